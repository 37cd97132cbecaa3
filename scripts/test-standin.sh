#!/usr/bin/env bash
# Runs the GPU tests on the stand-in device, which it compiles first. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/setup.sh"
python -m tests.support.standin python -m pytest -q -n 2 --dist worksteal tests/devices "$@"
