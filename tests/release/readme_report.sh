#!/bin/sh
# Run the README's report command as it is written there, with the fusedk in the given folder.
# It fetches the model's config from the Hugging Face Hub.
set -eu
command=$(grep '^fusedk report ' "$(dirname "$0")/../../README.md")
"$1"/$command --min-coverage 0.99
