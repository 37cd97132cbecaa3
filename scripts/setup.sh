# Sourced by the other scripts: makes .venv in the checkout if need be, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
. .venv/bin/activate
# Most modules are never imported, so bytecode is written on first use and not by pip.
unset PYTHONDONTWRITEBYTECODE
if ! cmp -s setup.cfg .venv/installed.cfg; then
  echo "Installing into $PWD/.venv"
  # The release that the tests are run against. DeepSpeed's build looks for torch, so it goes first.
  pip install --quiet --no-compile torch==2.13.0
  pip install --quiet --no-compile --editable ".[test]"
  DS_ACCELERATOR=cpu python -c "import deepspeed, transformers.trainer" >/dev/null
  cp setup.cfg .venv/installed.cfg
fi
