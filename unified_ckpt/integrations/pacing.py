"""Drives a learning-rate scheduler faster or slower than it is stepped, keeping its state in its own units."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR


@dataclass
class Pace:
    # Where the schedule stands, in its own steps.
    at: Fraction
    # How far one call of `step()` moves it.
    rate: Fraction
    # Whether a call is under way. A scheduler may call its own `step()`, which must not be paced again.
    stepping: bool = False


def pace_of(scheduler: Any) -> Pace | None:
    return getattr(scheduler, "unified_pace", None)


def set_pace(scheduler: Any, pace: Pace) -> None:
    """Make each `step()` advance the schedule by `pace.rate`."""
    if follows_a_metric(scheduler):
        return
    unpaced: Any = type(scheduler).__base__ if pace_of(scheduler) else type(scheduler)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if pace.stepping:
            return unpaced.step(self, *args, **kwargs)
        if any(value is not None for value in (*args, *kwargs.values())):
            # `step(epoch)` names the place to go to, in the schedule's own units.
            with _stepping(pace):
                result = unpaced.step(self, *args, **kwargs)
            pace.at = Fraction(getattr(self, "last_epoch", pace.at))
            return result
        whole_steps = math.floor(pace.at + pace.rate) - math.floor(pace.at)
        pace.at += pace.rate
        with _stepping(pace):
            for _ in range(whole_steps):
                unpaced.step(self, *args, **kwargs)
        if isinstance(self, LambdaLR):
            # Its function can also be asked between two of its steps.
            self._last_lr = rates_at(self, self.last_epoch + float(pace.at % 1))
            apply_last_rates(self, self.optimizer.param_groups)
        return None

    # On the class, because a scheduler's state dict is its instance's attributes.
    scheduler.__class__ = type(unpaced.__name__, (unpaced,), {"step": step, "unified_pace": pace})


@contextmanager
def _stepping(pace: Pace) -> Iterator[None]:
    pace.stepping = True
    try:
        yield
    finally:
        pace.stepping = False


def fast_forward(scheduler: Any, steps: int) -> None:
    """Move a new scheduler to where it would be after this many steps."""
    if follows_a_metric(scheduler):
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
        for _ in range(steps):
            scheduler.step()


def apply_last_rates(scheduler: Any, groups: list[dict[str, Any]]) -> None:
    """Give the groups the rates that the scheduler last worked out. Its `load_state_dict` does not."""
    for group, rate in zip(groups, getattr(scheduler, "_last_lr", ())):
        if torch.is_tensor(group["lr"]):
            group["lr"].fill_(rate)  # a compiled or captured step holds on to this tensor
        else:
            group["lr"] = rate


def rates_at(scheduler: LambdaLR, position: Any) -> list[Any]:
    return [base * factor(position) for base, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas)]


def follows_a_metric(scheduler: Any) -> bool:
    """As ReduceLROnPlateau and Transformers' GreedyLR do. Such a schedule has no steps to count."""
    return hasattr(scheduler, "patience")
