"""Runs one Trainer program with the switch off and on, stops and resumes both, and compares what a user would see.

To add a case, append a `Subject` to a list in `optimizers.py`, `adapters.py` or `loops.py`:

    Subject("cosine with restarts", settings={"lr_scheduler_type": "cosine_with_restarts"})

`python -m tests.differential` runs them all, given the packages in `requirements.txt`. `test_sample.py` runs a few.
"""

# It sets the environment, which must happen before torch is imported.
import tests.conftest  # noqa: F401
