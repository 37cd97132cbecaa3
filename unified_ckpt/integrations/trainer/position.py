"""Where a run stands in its data and its schedule, and how it goes on with other batch settings. Pure arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Batch(NamedTuple):
    """A run's batch settings."""

    per_device: int
    # The micro batches of one optimizer step.
    accumulation: int
    # The devices that train on different samples.
    replicas: int

    @property
    def micro_total(self) -> int:
        """The samples of one micro batch, over all replicas."""
        return self.per_device * self.replicas

    @property
    def total(self) -> int:
        """The global batch: the samples of one optimizer step."""
        return self.micro_total * self.accumulation

    def __str__(self) -> str:
        return f"{self.replicas} x batch {self.per_device} x accumulation {self.accumulation}"

    def keeping(self, total: int) -> Batch | None:
        """Settings with this global batch. The per-device batch never rises, since that can exhaust memory."""
        if total % self.replicas:
            return None
        per_replica = total // self.replicas
        per_device = next(size for size in range(self.per_device, 0, -1) if per_replica % size == 0)
        return Batch(per_device, per_replica // per_device, self.replicas)


class RunLength(NamedTuple):
    """How long the user asked the run to be. As in Trainer, `max_steps` counts only if it is positive."""

    max_steps: int
    epochs: float


@dataclass(frozen=True)
class DataPosition:
    """A run as of one step. Checkpoints store the fields under these names."""

    batch: Batch
    budget: RunLength
    # The step at which the run ends. After a change of the global batch it is not the user's `max_steps`.
    last_step: int
    # The samples of a whole epoch, with the first layout's padding or without its dropped tail. None if unknown.
    epoch_samples: int | None
    dataset_length: int | None
    # Whether each epoch stops at its last whole micro batch.
    whole_rounds: bool = False
    # The steps taken, the epoch that the next step is in, and the samples of that epoch that have been trained on.
    step: int = 0
    epoch: int = 0
    samples: int = 0
    # The scheduler was built for `schedule_steps`, stands at `schedule_at`, and moves by `schedule_rate` a step.
    schedule_steps: int = 0
    schedule_at: Fraction = Fraction(0)
    schedule_rate: Fraction = Fraction(1)
    # Whether the batch settings have ever changed, and whether the global batch or the dataset's length has.
    resized: bool = False
    rescaled: bool = False

    def record(self) -> dict[str, Any]:
        """The fields as plain data."""
        return vars(self) | {
            "batch": tuple(self.batch),
            "budget": tuple(self.budget),
            "schedule_at": str(self.schedule_at),
            "schedule_rate": str(self.schedule_rate),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> DataPosition:
        fields: dict[str, Any] = record | {
            "batch": Batch(*record["batch"]),
            "budget": RunLength(*record["budget"]),
            "schedule_at": Fraction(record["schedule_at"]),
            "schedule_rate": Fraction(record["schedule_rate"]),
        }
        return cls(**fields)

    def samples_left(self, samples: int) -> int:
        """In an epoch of known length, after `samples` of it."""
        assert self.epoch_samples is not None
        left = max(self.epoch_samples - samples, 0)
        return left - left % self.batch.micro_total if self.whole_rounds else left

    def steps_left(self, samples: int) -> int:
        """In an epoch of known length, after `samples` of it."""
        return ceil_div(self.samples_left(samples), self.batch.total)

    def after(self, steps: int) -> DataPosition:
        """Where the run stands this many steps later."""
        epoch = self.epoch
        samples = self.samples + steps * self.batch.total
        if self.epoch_samples is not None and steps >= self.steps_left(self.samples):
            in_later_epochs = steps - self.steps_left(self.samples)
            whole_epochs, in_last_epoch = divmod(in_later_epochs, max(self.steps_left(0), 1))
            epoch += 1 + whole_epochs
            samples = in_last_epoch * self.batch.total
        schedule_at = self.schedule_at + steps * self.schedule_rate
        return replace(self, step=self.step + steps, epoch=epoch, samples=samples, schedule_at=schedule_at)

    def at_epoch_end(self) -> DataPosition:
        """Where the run stands if its epoch ends here, as when a stream runs out or a callback says so."""
        return replace(self, epoch=self.epoch + 1, samples=0) if self.samples else self

    def steps_to(self, epoch: int, samples: int) -> int:
        """The steps until this many samples of that epoch have been trained on."""
        if epoch < self.epoch:
            return 0
        if epoch == self.epoch:
            return max(ceil_div(samples - self.samples, self.batch.total), 0)
        per_epoch = self.steps_left(0)
        in_epochs_between = (epoch - self.epoch - 1) * per_epoch
        in_last_epoch = min(ceil_div(samples, self.batch.total), per_epoch)
        return self.steps_left(self.samples) + in_epochs_between + in_last_epoch

    @property
    def steps_done(self) -> int:
        """In this epoch."""
        return ceil_div(self.samples, self.batch.total)

    @property
    def epochs_needed(self) -> int:
        """The epochs of the whole run, the last of which may be cut short."""
        end = self.after(max(self.last_step - self.step, 0))
        return end.epoch + 1 if end.samples else end.epoch


def continued(saved: DataPosition, fresh: DataPosition, drop_last: bool, portable: bool) -> DataPosition:
    """Join a checkpoint's position to the one that a fresh run would have with today's settings.

    `portable` says that we can deal out the epoch's samples ourselves, and so give any layout the saved one's steps.
    """
    rescaled_now = (saved.batch.total, saved.dataset_length) != (fresh.batch.total, fresh.dataset_length)
    position = replace(
        saved,
        batch=fresh.batch,
        budget=fresh.budget,
        dataset_length=fresh.dataset_length,
        resized=saved.resized or saved.batch != fresh.batch,
        rescaled=saved.rescaled or rescaled_now,
    )
    if not portable:
        position = replace(position, epoch_samples=fresh.epoch_samples, whole_rounds=False)
    elif rescaled_now:
        position = replace(position, epoch_samples=fresh.dataset_length, whole_rounds=drop_last)
    elif not position.resized and not position.rescaled:
        position = replace(position, epoch_samples=fresh.epoch_samples)
    # With its new length, the epoch may be over.
    position = position.after(0)

    if not position.rescaled:
        last_step = fresh.last_step
        if fresh.budget.max_steps <= 0 and portable and position.resized:
            # The epochs keep the saved layout's steps, of which Trainer's count knows nothing.
            last_step = math.ceil(fresh.budget.epochs * position.steps_left(0))
        return replace(position, last_step=last_step, schedule_steps=last_step)
    if not rescaled_now and saved.budget == fresh.budget:
        return position
    return _with_schedule_rescaled(saved, position, rescaled_now)


def _with_schedule_rescaled(saved: DataPosition, position: DataPosition, rescaled_now: bool) -> DataPosition:
    steps_left = _steps_wanted(saved, position)
    position = replace(position, last_step=position.step + steps_left)
    if rescaled_now and steps_left and saved.schedule_at < saved.schedule_steps:
        # What is left of the schedule is spread over the steps that are left.
        return replace(position, schedule_rate=(saved.schedule_steps - saved.schedule_at) / steps_left)
    # The user made the run longer or shorter, and its schedule with it, as in stock Trainer.
    rate = saved.schedule_rate * Fraction(position.batch.total, saved.batch.total)
    return replace(position, schedule_rate=rate, schedule_steps=math.ceil(saved.schedule_at + steps_left * rate))


def _steps_wanted(saved: DataPosition, position: DataPosition) -> int:
    """The steps from the checkpoint to the end that the user asks for."""
    budget = position.budget
    if budget.max_steps <= 0:
        whole_epochs, fraction = divmod(Fraction(str(budget.epochs)), 1)
        return position.steps_to(int(whole_epochs), math.ceil(fraction * position.samples_left(0)))
    if budget.max_steps != saved.budget.max_steps:
        return max(budget.max_steps - position.step, 0)
    # The same `max_steps` means the same data, in steps of another size.
    steps = max(saved.last_step - saved.step, 0)
    if position.epoch_samples is None or saved.dataset_length != position.dataset_length:
        return ceil_div(steps * saved.batch.total, position.batch.total)
    end = saved.after(steps)
    return position.steps_to(end.epoch, end.samples)


def deal(count: int, batch: Batch, ranks: int) -> list[range]:
    """Split a step's `count` samples among its micro batches: the first of every rank, then the second, and so on.

    A short last step is spread thinner rather than padded. Only if some rank would get nothing do positions run on
    past `count`.
    """
    micro_batches = ceil_div(count, batch.micro_total) * ranks
    size, with_one_more = divmod(max(count, micro_batches), micro_batches)
    starts = [number * size + min(number, with_one_more) for number in range(micro_batches + 1)]
    return [range(start, end) for start, end in pairwise(starts)]
