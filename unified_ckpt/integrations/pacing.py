"""Drives a learning-rate scheduler faster or slower than it is stepped, keeping its state in its own units."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LambdaLR


@dataclass
class Pace:
    at: Fraction
    rate: Fraction


def pace_of(scheduler: Any) -> Pace | None:
    return getattr(scheduler, "unified_pace", None)


def set_pace(scheduler: Any, pace: Pace) -> None:
    """Make each `step()` advance the schedule by `pace.rate`."""
    if hasattr(scheduler, "patience"):  # it follows a metric, not the step
        return
    cls: Any = type(scheduler).__base__ if pace_of(scheduler) else type(scheduler)

    def step(self: Any) -> None:
        whole = math.floor(pace.at + pace.rate) - math.floor(pace.at)
        pace.at += pace.rate
        for _ in range(whole):
            cls.step(self)
        if isinstance(self, LambdaLR):
            for group, rate in zip(self.optimizer.param_groups, rates_at(self, self.last_epoch + float(pace.at % 1))):
                group["lr"] = rate
            self._last_lr = [group["lr"] for group in self.optimizer.param_groups]

    # On the class, because a scheduler's state dict is its instance's attributes.
    scheduler.__class__ = type(cls.__name__, (cls,), {"step": step, "unified_pace": pace})


def rates_at(scheduler: LambdaLR, position: Any) -> list[Any]:
    return [base * factor(position) for base, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas)]
