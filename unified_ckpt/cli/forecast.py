"""What `inspect --ranks` reports: how a resume on another number of ranks would go, judged by the checkpoint alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from unified_ckpt.adapters import stateful
from unified_ckpt.conventions import sections
from unified_ckpt.errors import MismatchError, some
from unified_ckpt.fragment import MOMENT, OPAQUE, RANK, STATE, WEIGHT, Catalog, Key
from unified_ckpt.integrations.trainer import batches, trl_trainers
from unified_ckpt.integrations.trainer.position import Batch
from unified_ckpt.planning import replicas
from unified_ckpt.source import Request, Source

_FIRST_RANK = 'To give all ranks the first rank\'s, set the option rank_state to "first".'
_FRESH_OPTIMIZER = "To start the optimizer afresh, set load_optimizer_states to false."


def forecast(source: Source, ranks: int) -> dict[str, Any]:
    """For the same model, optimizer and arguments. "obstacles" would stop the resume, and "cautions" would not."""
    obstacles: list[str] = []
    cautions: list[str] = []
    models = [source, *source.parts.values()]
    for model in models:
        prefix = "" if model.part is None else f"Part {model.part!r}: "
        stopping, notable = _judge(model, ranks)
        obstacles += [prefix + text for text in stopping]
        cautions += [prefix + text for text in notable]
    trainer = source.states().get(sections.TRAINER, {})
    batch = _batch(source, trainer, ranks, obstacles, cautions)
    sizes = [_bytes_per_rank(model.catalog, ranks) for model in models]
    return {
        "ranks": ranks,
        "resumes": not obstacles,
        "batch": batch and batch._asdict() | {"total": batch.total},
        "bytes_per_rank": {sharding: sum(size[sharding] for size in sizes) for sharding in sizes[0]},
        "obstacles": obstacles,
        "cautions": cautions,
    }


def _judge(source: Source, ranks: int) -> tuple[list[str], list[str]]:
    """One model's obstacles and cautions."""
    catalog, optimizer, states = source.catalog, source.optimizer, source.states()
    obstacles: list[str] = []
    cautions: list[str] = []
    if source.lacks_optimizer:
        cautions.append(f"The optimizer's state cannot be read here. {source.lacks_optimizer}")
    elif optimizer is None and source.part is None:
        # A script may load into a job with no optimizer, but Trainer always has one.
        findings = obstacles if sections.TRAINER in states else cautions
        findings.append(f"Only the weights were saved. {_FRESH_OPTIMIZER}")
    if catalog.lossy:
        cautions.append(f"The resume is not exact: {catalog.lossy}.")
    if ranks == catalog.world_size:
        return obstacles, cautions

    far_apart, drifted = replicas.verdict(states.get(sections.REPLICAS, {}), False, Request())
    obstacles += far_apart
    cautions += drifted
    if obstacle := stateful.reshard_obstacle(source):
        obstacles.append(f"It {obstacle} {_FIRST_RANK}")
    if by_rank := states.get(sections.RANK_OPTIMIZER):
        obstacles.append(f"The optimizer's {some(by_rank['differences'])} differed among the ranks. {_FIRST_RANK}")
    owned = states.get(sections.OWNED_OPTIMIZER, {})
    owned_varies = Key(sections.OWNED_OPTIMIZER, STATE) in source.varies or any(k.slot == RANK for k in source.varies)
    opaque = optimizer.opaque_names if optimizer else {}
    sharded = [name for name in opaque if optimizer and name not in optimizer.opaque_values]
    if (owned_varies and owned.get("cut")) or (sharded and not owned.get("wholes")):
        obstacles.append(f"The optimizer keeps state for each shard, which cannot be resharded. {_FRESH_OPTIMIZER}")
    elif owned_varies:
        obstacles.append(f"The optimizer's state_dict() differed among the ranks. {_FIRST_RANK}")
    elif opaque or owned.get("cut"):
        cautions.append("The optimizer's state is not elementwise. It resumes only unsharded, as under DDP.")
    return obstacles, cautions


def _batch(
    source: Source, trainer: Mapping[str, Any], ranks: int, obstacles: list[str], cautions: list[str]
) -> Batch | None:
    """The settings that Trainer would choose. None for other jobs, whose scripts or configs set the batch."""
    if not trainer.get("batch"):
        return None
    saved, world_size = Batch(**trainer["batch"]), source.catalog.world_size
    replicas_now, rest = divmod(ranks * saved.replicas, world_size)
    if rest:
        cautions.append(
            f"Each copy of the model spanned {world_size // saved.replicas} ranks, which does not divide {ranks}. "
            "Choose other parallel sizes."
        )
        return None
    typed = tuple(trainer.get("typed", (saved.per_device, saved.accumulation)))
    configured = Batch(typed[0], typed[1], replicas_now)
    batch, reason = batches.choose(configured, saved, (typed[0], typed[1]), "keep", configured.per_device)
    if reason:
        cautions.append(f"The global batch changes from {saved.total} to {batch.total}: {reason}.")
    elif trainer.get("generation"):
        generation = trl_trainers.Generation(*trainer["generation"]["configured"])
        try:
            batch = trl_trainers.resumed_generation(generation, configured, batch, dict(trainer))[1]
        except MismatchError as error:
            obstacles.append(str(error))
    return batch


def _bytes_per_rank(catalog: Catalog, ranks: int) -> dict[str, int]:
    """Weights, masters and moments under plain data parallelism. Gradients and activations come on top."""
    weights = optimizer = 0
    for key, info in catalog.tensors.items():
        if key.slot == WEIGHT:
            weights += math.prod(info.shape) * (info.training_dtype or info.dtype).itemsize
            optimizer += info.nbytes if info.training_dtype else 0
        elif key.slot.startswith((MOMENT, OPAQUE)):
            optimizer += info.nbytes
    return {
        "unsharded": weights + optimizer,
        "optimizer_sharded": weights + math.ceil(optimizer / ranks),
        "fully_sharded": math.ceil((weights + optimizer) / ranks),
    }
