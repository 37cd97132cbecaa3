"""What TRL's trainers keep beside Trainer's own state: a reference model that moves, and batches of rollouts.

TRL is optional, so its objects are known by their classes' names and their attributes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from unified_ckpt.errors import MismatchError
from unified_ckpt.integrations.trainer.position import Batch
from unified_ckpt.options import CONFIG

# The name of the part.
REFERENCE = "ref_model"


def moving_reference(trainer: Any) -> Any:
    """The reference model, if `sync_ref_model` mixes the trained weights into it. Otherwise a script can rebuild it."""
    for callback in trainer.callback_handler.callbacks:
        if _is_trls(callback, "SyncRefModelCallback"):
            return callback.ref_model
    return None


class Generation(NamedTuple):
    """How GRPO and RLOO batch their rollouts. Their config works one number out from the other and the rank count."""

    # The completions that are generated at once, over all ranks.
    batch_size: int
    # The micro batches that they are trained on in.
    micro_batches: int

    @classmethod
    def of(cls, trainer: Any) -> Generation | None:
        numbers = [getattr(trainer.args, name, None) for name in ("generation_batch_size", "steps_per_generation")]
        return cls(numbers[0], numbers[1]) if numbers[0] and numbers[1] else None


def generation_record(trainer: Any, configured: Generation | None) -> dict[str, Any] | None:
    """For the Trainer section: the settings trained with, and those in the user's arguments."""
    used = Generation.of(trainer)
    return {"used": tuple(used), "configured": tuple(configured)} if used and configured else None


def resumed_generation(
    configured: Generation, configured_batch: Batch, batch: Batch, section: dict[str, Any]
) -> tuple[Generation, Batch]:
    """The settings that give each step the saved run's prompts, for a run that keeps its global batch as `batch`."""
    size = _size_to_keep(configured, configured_batch, section)
    if size % batch.replicas:
        raise MismatchError(
            f"The run generates {size} completions at once, which cannot be split among {batch.replicas} replicas. "
            f'Resume on a number of GPUs that divides it, or set "global_batch" to "new" in {CONFIG}.'
        )
    # A micro batch must divide both a step and a generation.
    most = math.gcd(size, batch.total) // batch.replicas
    per_device = next(count for count in range(batch.per_device, 0, -1) if most % count == 0)
    batch = Batch(per_device, batch.total // batch.replicas // per_device, batch.replicas)
    return Generation(size, size // batch.micro_total), batch


def _size_to_keep(configured: Generation, configured_batch: Batch, section: dict[str, Any]) -> int:
    saved_batch = Batch(**section["batch"])
    once_a_step = configured.micro_batches == configured_batch.accumulation
    if not (record := section.get("generation")):
        # Stock's checkpoints and the first release's do not record it, and once a step is TRL's default.
        return saved_batch.total if once_a_step else configured.batch_size
    used, before = Generation(*record["used"]), Generation(*record["configured"])
    # The user gives one of the two numbers, and the other follows the rank count.
    unchanged = configured.batch_size == before.batch_size or configured.micro_batches == before.micro_batches
    return used.batch_size if unchanged else configured.batch_size


@contextmanager
def applied(trainer: Any, generation: Generation | None) -> Iterator[None]:
    """Train with these settings, and then give the user's arguments back as they were."""
    before = Generation.of(trainer)
    if generation is None or before is None:
        yield
        return
    args = trainer.args
    args.generation_batch_size, args.steps_per_generation = generation
    try:
        yield
    finally:
        args.generation_batch_size, args.steps_per_generation = before


def count_prompts(prompts: int, section: dict[str, Any]) -> None:
    """The first release sometimes recorded the repeats of the prompts as the dataset's length."""
    if section.get("course") and "generation" not in section:
        section["course"]["dataset_length"] = prompts


def repeats_prompts(sampler: Any) -> bool:
    """Whether the sampler gives each generation's prompts again for each of its micro batches."""
    return _is_trls(sampler, "RepeatSampler")


def generation_size(sampler: Any) -> int:
    """Of a sampler that `repeats_prompts`: the completions that are generated at once."""
    return sampler.batch_size * sampler.mini_repeat_count


def skip_shuffles(sampler: Any, epochs: int) -> None:
    """Such a sampler draws each epoch's order from one generator of its own, and has no `set_epoch`."""
    if not hasattr(sampler, "set_epoch"):
        for _ in range(epochs):
            next(iter(sampler), None)


def _is_trls(value: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name and cls.__module__.startswith("trl.") for cls in type(value).__mro__)
