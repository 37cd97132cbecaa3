#!/usr/bin/env bash
# Runs the main resume tests with the given Python, to try the releases that it has. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
shift
# uv compiles no bytecode, so without this every process would compile torch again.
unset PYTHONDONTWRITEBYTECODE
"$python" -m pytest -q -p no:cacheprovider "$@" \
  tests/integrations/test_releases.py tests/adapters/test_engine_layouts.py tests/format/test_kept_checkpoints.py \
  tests/integrations/trainer/test_trainer_{resume,rescale}.py \
  tests/exporters/test_optimizer_file.py::test_a_plain_adamw_continues_from_it \
  tests/saving/test_background.py::test_{an_engines_background_save_equals_a_blocking_one,trainer_saves_in_the_background_on_separate_disks} \
  tests/planning/test_lossy_jobs.py::test_trainer_resumes_on_another_rank_count \
  tests/integrations/test_accelerate.py::test_a_run_moves_twice_with_its_schedule
