#!/bin/sh
# Install the last commit from a wheel, an sdist and a git URL, each into a new environment outside
# the checkout, and use it there.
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
user=source/tests/release/installed.py
[ "$(uname)" = Linux ] && nvrtc="cuda-bindings nvidia-cuda-nvrtc" || nvrtc=

for origin in dist/*.whl dist/*.tar.gz "git+file://$work/source"; do
  printf '\n== %s\n' "$origin"
  rm -rf used
  "${PYTHON:-python3}" -m venv used
  used/bin/pip install --quiet --no-compile --constraint source/constraints.txt "$origin" $nvrtc
  used/bin/fusedk doctor
  used/bin/fusedk report $user:build --device cuda --dtype bfloat16 --html used/report.html
  used/bin/fusedk selftest
  used/bin/python $user
done
echo "All three work."
