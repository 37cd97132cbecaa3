#!/usr/bin/env bash
# Installs the lowest release of everything that setup.cfg allows, on Python 3.10, into .venv/oldest.
set -euo pipefail
cd "$(dirname "$0")/.."
home="$PWD/.venv/oldest"
cmp -s setup.cfg "$home/installed.cfg" && exit
rm -rf "$home"
if python3.10 -c "import ensurepip" 2>/dev/null; then
  python3.10 -m venv "$home"
else
  micromamba create -q -y -p "$home" -c conda-forge python=3.10 pip
fi
"$home/bin/python" -m pip install --quiet uv
"$home/bin/python" - >"$home/requirements.txt" <<'END'
import configparser

config = configparser.ConfigParser()
config.read("setup.cfg")
print(config["options"]["install_requires"])
END
# With Triton and no GPU, DeepSpeed 0.16 cannot be imported.
echo triton >"$home/excluded.txt"
"$home/bin/uv" pip install --quiet --python "$home/bin/python" --resolution lowest-direct \
  --requirements "$home/requirements.txt" --excludes "$home/excluded.txt" \
  "botocore>=1.36" "datasets>=3.6" "peft>=0.17.1" "pytest>=8.4" "pytest-xdist>=3.8" "setuptools>=77"
cp setup.cfg "$home/installed.cfg"
