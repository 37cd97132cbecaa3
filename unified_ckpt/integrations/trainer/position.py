"""Where a run stands in its data and its schedule, and how it goes on with other batch settings. Pure arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple


class Batch(NamedTuple):
    per_device: int
    accumulation: int
    replicas: int

    @property
    def round(self) -> int:
        """The samples of one micro batch on every replica."""
        return self.per_device * self.replicas

    @property
    def total(self) -> int:
        return self.round * self.accumulation

    def __str__(self) -> str:
        return f"{self.replicas} x batch {self.per_device} x accumulation {self.accumulation}"

    def keeping(self, total: int) -> Batch | None:
        """Settings with this global batch. The per-device batch never rises, since that can exhaust memory."""
        if total % self.replicas:
            return None
        share = total // self.replicas
        per_device = next(size for size in range(self.per_device, 0, -1) if share % size == 0)
        return Batch(per_device, share // per_device, self.replicas)


class Budget(NamedTuple):
    """How long the user asked the run to be."""

    max_steps: int
    epochs: float


@dataclass(frozen=True)
class DataPosition:
    """A run from one step on."""

    batch: Batch
    budget: Budget
    last_step: int
    # The samples of a whole epoch, with the first layout's padding or without its dropped tail. None if unknown.
    epoch_samples: int | None
    dataset_length: int | None
    # Whether each epoch stops at its last whole round.
    whole_rounds: bool = False
    step: int = 0
    epoch: int = 0
    samples: int = 0  # consumed in this epoch
    # The scheduler was built for `schedule_steps`, stands at `schedule_at`, and moves by `schedule_rate` a step.
    schedule_steps: int = 0
    schedule_at: Fraction = Fraction(0)
    schedule_rate: Fraction = Fraction(1)
    # Whether the layout has ever changed, and whether the global batch or the data has.
    resized: bool = False
    rescaled: bool = False

    def record(self) -> dict[str, object]:
        fractions = {"schedule_at": str(self.schedule_at), "schedule_rate": str(self.schedule_rate)}
        return vars(self) | {"batch": tuple(self.batch), "budget": tuple(self.budget)} | fractions

    @classmethod
    def from_record(cls, record: dict) -> DataPosition:
        fractions = {key: Fraction(record[key]) for key in ("schedule_at", "schedule_rate")}
        fields: dict = record | {"batch": Batch(*record["batch"]), "budget": Budget(*record["budget"])} | fractions
        return cls(**fields)

    def samples_left(self, samples: int) -> int:
        """In an epoch of known length, after `samples` of it."""
        assert self.epoch_samples is not None
        left = max(self.epoch_samples - samples, 0)
        return left - left % self.batch.round if self.whole_rounds else left

    def steps_left(self, samples: int) -> int:
        return -(-self.samples_left(samples) // self.batch.total)

    def after(self, steps: int) -> DataPosition:
        """Where the run stands this many steps later."""
        epoch, samples = self.epoch, self.samples + steps * self.batch.total
        if self.epoch_samples is not None and steps >= self.steps_left(self.samples):
            epochs, rest = divmod(steps - self.steps_left(self.samples), max(self.steps_left(0), 1))
            epoch, samples = epoch + 1 + epochs, rest * self.batch.total
        at = self.schedule_at + steps * self.schedule_rate
        return replace(self, step=self.step + steps, epoch=epoch, samples=samples, schedule_at=at)

    def steps_to(self, epoch: int, samples: int) -> int:
        if epoch <= self.epoch:
            return max(-(-(samples - self.samples) // self.batch.total), 0) if epoch == self.epoch else 0
        between = (epoch - self.epoch - 1) * self.steps_left(0)
        return self.steps_left(self.samples) + between + min(-(-samples // self.batch.total), self.steps_left(0))

    @property
    def steps_done(self) -> int:
        """In this epoch."""
        return -(-self.samples // self.batch.total)

    @property
    def epochs_needed(self) -> int:
        end = self.after(max(self.last_step - self.step, 0))
        return end.epoch + (end.samples > 0)


def continued(saved: DataPosition, fresh: DataPosition, drop_last: bool, portable: bool) -> DataPosition:
    """Join a checkpoint's position to the one that a fresh run would have with today's settings.

    `portable` says that we can deal out the epoch's samples ourselves, and so give any layout the saved one's steps.
    """
    changed = (saved.batch.total, saved.dataset_length) != (fresh.batch.total, fresh.dataset_length)
    position = replace(saved, batch=fresh.batch, budget=fresh.budget, dataset_length=fresh.dataset_length)
    position = replace(
        position, resized=saved.resized or saved.batch != fresh.batch, rescaled=saved.rescaled or changed
    )
    if not portable:
        position = replace(position, epoch_samples=fresh.epoch_samples, whole_rounds=False)
    elif changed:
        position = replace(position, epoch_samples=fresh.dataset_length, whole_rounds=drop_last)
    elif not position.resized and not position.rescaled:
        position = replace(position, epoch_samples=fresh.epoch_samples)
    position = position.after(0)
    if not position.rescaled:
        by_epochs = fresh.budget.max_steps <= 0 and portable and position.resized
        last = math.ceil(fresh.budget.epochs * position.steps_left(0)) if by_epochs else fresh.last_step
        return replace(position, last_step=last, schedule_steps=last)
    if not changed and saved.budget == fresh.budget:
        return position
    left = _steps_wanted(saved, position)
    position = replace(position, last_step=position.step + left)
    if changed and left and saved.schedule_at < saved.schedule_steps:
        return replace(position, schedule_rate=(saved.schedule_steps - saved.schedule_at) / left)
    # The user made the run longer or shorter, and its schedule with it, as in stock Trainer.
    rate = saved.schedule_rate * Fraction(fresh.batch.total, saved.batch.total)
    return replace(position, schedule_rate=rate, schedule_steps=math.ceil(saved.schedule_at + left * rate))


def _steps_wanted(saved: DataPosition, position: DataPosition) -> int:
    budget = position.budget
    if budget.max_steps <= 0:
        epochs, part = divmod(Fraction(str(budget.epochs)), 1)
        return position.steps_to(int(epochs), math.ceil(part * position.samples_left(0)))
    if budget.max_steps != saved.budget.max_steps:
        return max(budget.max_steps - position.step, 0)
    # The same `max_steps` means the same data, in steps of another size.
    steps = max(saved.last_step - saved.step, 0)
    if position.epoch_samples is None or saved.dataset_length != position.dataset_length:
        return -(-steps * saved.batch.total // position.batch.total)
    end = saved.after(steps)
    return position.steps_to(end.epoch, end.samples)


def deal(count: int, batch: Batch, ranks: int) -> list[range]:
    """Split a step's samples among its micro batches, round by round and rank by rank.

    A short last step is spread thinner rather than padded. Only if some rank would get nothing do positions run on
    past `count`.
    """
    slots = -(-count // batch.round) * ranks
    size, larger = divmod(max(count, slots), slots)
    return [range(*ends) for ends in pairwise(slot * size + min(slot, larger) for slot in range(slots + 1))]
