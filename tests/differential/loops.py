"""Ways to run Trainer's loop: schedules, precision, and where in an epoch the checkpoint falls."""

from functools import partial

from tests.differential.case import Subject
from tests.support import models

SUBJECTS = [
    Subject("dropout", model=partial(models.llama, attention_dropout=0.3), random=True),
    Subject("accumulation", {"gradient_accumulation_steps": 2}),
    Subject("best model at the end", {"load_best_model_at_end": True, "greater_is_better": True}),
]
