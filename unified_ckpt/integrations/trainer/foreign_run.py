"""Going on with a run that another program began: its step and optimizer, under Trainer's own schedule and data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction

from unified_ckpt.adapters.job import Job
from unified_ckpt.comm import RankGroup
from unified_ckpt.integrations import pacing
from unified_ckpt.integrations.trainer.position import DataPosition
from unified_ckpt.source import Source


def position_from(fresh: DataPosition, step: int) -> DataPosition:
    """`max_steps` counts the other program's steps too. Epochs are passes over this dataset, which starts now."""
    last = fresh.last_step + (0 if fresh.budget.max_steps > 0 else step)
    return replace(fresh, step=step, last_step=last, schedule_steps=last, schedule_at=Fraction(step), rescaled=True)


@contextmanager
def own_schedule(comm: RankGroup, job: Job, source: Source, program: str) -> Iterator[None]:
    """Move the job's schedule to the checkpoint's step, and keep its rates through a load."""
    step = source.catalog.step or 0
    groups = job.param_groups() or []
    if job.scheduler is not None:
        pacing.fast_forward(job.scheduler, step)
    rates = [{key: value for key, value in group.items() if key in ("lr", "initial_lr")} for group in groups]
    yield
    saved = source.optimizer.groups[0].get("lr") if source.optimizer else None
    for group, own in zip(groups, rates):
        group.update(own)
    before = "" if saved is None else f" (it was {saved:.3g})"
    comm.warn(
        f"Going on from step {step} of the {program} run in {source.path}. This run's own schedule is taken up at "
        f"that step, with a learning rate of {groups[0]['lr']:.3g}{before}. The data starts from its beginning."
    )
