#!/usr/bin/env bash
# Sets up and runs the tests that compile nothing. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/setup.sh"
python -m pytest -q -n 2 --dist worksteal "$@"
