"""Ways to run Trainer's loop: schedules, callbacks, and where in an epoch the checkpoint falls."""

from functools import partial

import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from tests.differential.case import Subject
from tests.support import models
from tests.support.trainers import Samples, Stream

with_dropout = partial(models.llama, attention_dropout=0.3)
# It halves the rate at every evaluation but the first, so one too many or too few shows.
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9, "factor": 0.5},
    "metric_for_best_model": "loss",
}
EACH_EPOCH = {"eval_strategy": "epoch", "max_steps": 6}
EPOCH_OF_TWO_STEPS = 12


class WarmupThenDecay(torch.optim.lr_scheduler.LRScheduler):
    """Like Accelerate's wrapper it has a `scheduler`, but it also has state of its own."""

    def __init__(self, optimizer, warmup=2):
        self.scheduler, self.warmup = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), warmup
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / self.warmup for rate in self.base_lrs]

    def step(self):
        if self.last_epoch + 1 < self.warmup:
            super().step()
        else:
            self.scheduler.step()

    def state_dict(self):
        return {"at": self.last_epoch, "inner": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.last_epoch = state["at"]
        self.scheduler.load_state_dict(state["inner"])


class ShortEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 2 == 0


def _at_epoch_end(name, settings=(), data=Samples, **fields):
    """The checkpoint falls on the first epoch's last step. With dropout, the generators must be right too."""
    fields.setdefault("model", with_dropout)
    short = partial(data, EPOCH_OF_TWO_STEPS)
    return Subject(name, EACH_EPOCH | dict(settings), data=short, random=fields["model"] is with_dropout, **fields)


EPOCH_ENDS = [
    _at_epoch_end("a save before the epoch's evaluation", PLATEAU),
    _at_epoch_end("a save after the epoch's evaluation", PLATEAU | {"save_strategy": "epoch"}),
    _at_epoch_end("a stream, saved before the epoch's evaluation", PLATEAU, Stream),
    _at_epoch_end("a stream, saved after the epoch's evaluation", PLATEAU | {"save_strategy": "epoch"}, Stream),
    _at_epoch_end("an epoch's evaluation without dropout", PLATEAU, model=models.llama),
    _at_epoch_end(
        "early stopping at the epoch's evaluation",
        {"metric_for_best_model": "loss", "restore_callback_states_from_checkpoint": True},
        callbacks=lambda: [EarlyStoppingCallback(early_stopping_patience=1, early_stopping_threshold=9.0)],
        stop=4,
    ),
    Subject(
        "epochs that a callback ends",
        EACH_EPOCH | {"max_steps": -1, "num_train_epochs": 3},
        callbacks=lambda: [ShortEpochs()],
    ),
]

SUBJECTS = [
    Subject("dropout", model=with_dropout, random=True),
    Subject("accumulation", {"gradient_accumulation_steps": 2}),
    Subject("best model at the end", {"load_best_model_at_end": True, "greater_is_better": True}),
    Subject("a scheduler that wraps another", scheduler=WarmupThenDecay),
    *EPOCH_ENDS,
]
