"""A scheduler that Accelerate steps once for each process, across a change in their number.

A tick is one step of the scheduler. `ticks` is how many there are for each step of the optimizer.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from unified_ckpt.integrations.pacing import Pace, follows_a_metric, pace_of, rates_at, set_pace


def record(scheduler: Any, ticks: int, global_batch: int | None) -> dict[str, Any]:
    """What `carry_on` needs to be given as `saved`."""
    if pace := pace_of(scheduler):
        ticks = int(ticks * pace.rate)
    return {"ticks": ticks, "batch": global_batch, "curve": _curve(scheduler)}


def carry_on(scheduler: Any, ticks: int, global_batch: int | None, saved: dict[str, Any]) -> str | None:
    """Keep the learning rate on the saved schedule. Returns a warning if that cannot be done."""
    ratio = Fraction(saved.get("ticks", 1), ticks)
    # A LambdaLR's lengths come from the script, and may have been multiplied by the process count.
    if isinstance(scheduler, LambdaLR) and _curve(scheduler) != saved.get("curve"):
        scheduler.last_epoch = math.floor(scheduler.last_epoch / ratio)
        then = scheduler.get_last_lr()[0]
        now = rates_at(scheduler, scheduler.last_epoch)[0]
        if not math.isclose(now, then, rel_tol=0.01):
            return f"The schedule is not the one that was saved: the learning rate moves from {then:.3g} to {now:.3g}."
        return None
    # With the same curve and a global batch that follows the process count, a tick is one batch, as it was.
    if isinstance(scheduler, LambdaLR) and global_batch and saved.get("batch") == global_batch * ratio:
        ratio = Fraction(1)
    if ratio != 1 or pace_of(scheduler):
        set_pace(scheduler, Pace(Fraction(0), ratio))
    return None


def _curve(scheduler: Any) -> list[float | None]:
    """Samples of a LambdaLR's function, from its start to far past any run's end."""
    if not isinstance(scheduler, LambdaLR):
        return []
    samples: list[float | None] = []
    try:
        function = _with_own_state(scheduler.lr_lambdas[0])
    except Exception:  # not every object can be copied
        function = scheduler.lr_lambdas[0]
    for power in range(200):
        try:
            samples.append(float(function(int(1.1**power))))
        except Exception:  # the script's function need not be defined past its last step
            samples.append(None)
    return samples


def _with_own_state(function: Any) -> Callable[[int], Any]:
    """A copy to take samples of. A function with warm restarts, for one, notes in itself how far it has come."""

    def own(value: Any) -> Any:
        # Not a deep copy: the function may well hold the optimizer or the model.
        return copy.copy(value) if isinstance(value, list | dict | set) else value

    def own_cell(cell: CellType) -> CellType:
        with suppress(ValueError):  # the variable has no value yet
            return CellType(own(cell.cell_contents))
        return cell

    if isinstance(function, MethodType):
        return MethodType(function.__func__, _with_own_state(function.__self__))
    if isinstance(function, FunctionType):
        cells = tuple(map(own_cell, function.__closure__ or ()))
        twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin
    twin = copy.copy(function)
    if twin is not function and hasattr(twin, "__dict__"):
        vars(twin).update({name: own(value) for name, value in vars(function).items()})
    return twin


def carry_on_from_stock(scheduler: Any, ticks: int, processes: int) -> str | None:
    """The same after a load of stock files, which do not record how often the scheduler was stepped.

    `processes` is how many wrote their generators. That is 1 if the main process saved alone.
    """
    position = getattr(scheduler, "last_epoch", 0)
    if position <= 0 or processes == ticks or follows_a_metric(scheduler):
        return None
    states = scheduler.optimizer.state.values()
    steps = max((int(state["step"]) for state in states if isinstance(state, dict) and "step" in state), default=0)
    if steps and position % steps == 0:
        ticks_then = position // steps
    elif ticks > 1 and processes > 1:
        ticks_then = processes
    else:
        return None
    if ticks_then == ticks:
        return None
    if isinstance(scheduler, LambdaLR) and math.isclose(rates_at(scheduler, position)[0], scheduler.get_last_lr()[0]):
        # Its lengths do not seem to follow the process count, so they count batches, whose earlier size is unknown.
        return (
            f"The schedule moved {ticks_then} times a step when it was saved, and now moves {ticks} times. "
            "That is right only if the global batch has changed by the same factor."
        )
    return carry_on(scheduler, ticks, None, {"ticks": ticks_then})
