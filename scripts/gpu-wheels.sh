#!/usr/bin/env bash
# Collects what scripts/gpu.sh needs on an offline x86-64 machine that has only torch, Transformers and Accelerate.
#
#   bash scripts/gpu-wheels.sh FOLDER [PYTHON_VERSION]     # the version on that machine; 3.12 by default
set -euo pipefail
folder=${1:?Usage: bash scripts/gpu-wheels.sh FOLDER [PYTHON_VERSION]}
version=${2:-3.12}
if compgen -G "$folder/*.whl" >/dev/null; then
  echo "$folder already has wheels, and two releases of one package cannot be installed. Give an empty folder." >&2
  exit 2
fi

required=$(sed -n '/^install_requires/,/^$/s/^ \+//p' "$(dirname "$0")/../setup.cfg")
mapfile -t small < <(grep -vE '^(torch|transformers|accelerate|deepspeed|fsspec|numpy)\b' <<<"$required")
of_deepspeed=(einops hjson msgpack ninja py-cpuinfo)

# The dependencies of these two would bring torch. DeepSpeed is published as source, and its wheel is pure Python.
DS_BUILD_OPS=0 python -m pip wheel --quiet --no-deps --wheel-dir "$folder" "$(grep ^deepspeed <<<"$required")" peft
python -m pip download --quiet --dest "$folder" --only-binary=:all: --python-version "$version" \
  --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
  "${small[@]}" "${of_deepspeed[@]}" pytest pytest-xdist
du -sh "$folder"
