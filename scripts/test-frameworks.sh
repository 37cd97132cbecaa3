#!/usr/bin/env bash
# Runs each training framework, unedited and at its own pins, with the switch off and on. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/setup.sh"
ALL_FRAMEWORKS=1 python -m pytest -m slow -rP tests/frameworks "$@"
