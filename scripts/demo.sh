#!/usr/bin/env bash
# Sets up, trains, stops, resumes on another rank count and opens the optimizer file. Arguments go to the demo.
set -euo pipefail
. "$(dirname "$0")/setup.sh"
python examples/demo.py "$@"
