#!/bin/sh
# Install the last commit from a wheel, an sdist and a git URL, each into a new environment outside
# the checkout, and use it there. The last one then gets the newest transformers, with no pin.
# TORCH names another version of torch than the pinned one.
set -eu
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export FUSEDK_CACHE_DIR="$work/used/cache" TORCHINDUCTOR_CACHE_DIR="$work/used/inductor"

git clone --quiet "$checkout" source
"${PYTHON:-python3}" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
cp source/constraints.txt .
if [ -n "${TORCH:-}" ]; then  # A torch that is built for CUDA pins those packages itself.
  { grep -v -e '^torch==' -e cuda source/constraints.txt; echo "torch==$TORCH"; } >constraints.txt
fi
user=source/tests/release/installed.py
[ "$(uname)" = Linux ] && nvrtc="cuda-bindings nvidia-cuda-nvrtc" || nvrtc=

for origin in dist/*.whl dist/*.tar.gz "git+file://$work/source"; do
  printf '\n== %s\n' "$origin"
  rm -rf used
  "${PYTHON:-python3}" -m venv used
  used/bin/pip install --quiet --no-compile --constraint constraints.txt "$origin" $nvrtc
  used/bin/fusedk doctor
  used/bin/fusedk report $user:build --device cuda --dtype bfloat16 --html used/report.html
  used/bin/fusedk selftest
  used/bin/python $user
done

printf '\n== the newest transformers\n'
used/bin/pip install --quiet --no-compile transformers pytest
used/bin/pip freeze | grep '^transformers=='
source/tests/release/readme_report.sh used/bin
used/bin/pytest -q source/tests/models/test_zoo.py source/tests/patterns/test_expert_rules.py
echo "All three work, and so does the newest transformers."
