"""What the stock Trainer and Accelerate save beside the tensors, whatever the backend."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any, cast

from unified_ckpt.conventions import sections
from unified_ckpt.conventions.model_config import TRAINER_STATE
from unified_ckpt.errors import CorruptCheckpointError, some
from unified_ckpt.fragment import STATE, Key
from unified_ckpt.importers.huggingface import accelerate, adapters
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.pickles import fields
from unified_ckpt.importers.toolkit.state import scheduler_section
from unified_ckpt.storage import Store

_MOST_BYTES = 1 << 30


def add_state(source: Imported) -> None:
    # Under DeepSpeed, the engine's files are one level down.
    nested = source.format in ("deepspeed", "universal")
    store = source.store.parent()[0] if nested else source.store
    try:
        names = store.entries()
    except PermissionError:  # the user's rights may end at the checkpoint
        return
    if nested and TRAINER_STATE not in names and not accelerate.count_processes(names):
        return
    accelerate.add_state(source, store, names)
    if accelerate.holds_several_models(names):
        if nested:
            accelerate.add_engines(source, store, names)
    elif file := next((name for name in ("scheduler.pt", "scheduler.bin") if name in names), None):
        source.sections[sections.SCHEDULER] = scheduler_section(source, source.load(file, store))
    if "scaler.pt" in names and (scaler := source.load("scaler.pt", store)):
        for model in (source, *source.parts.values()):
            cast(Imported, model).sections[sections.LOSS_SCALE] = sections.loss_scale_of_torch(scaler)
    if nested and source.catalog.omitted:
        adapters.add_frozen(source, store)
    if (data := store.read(TRAINER_STATE, _MOST_BYTES)) is not None:
        _add_progress(source, store, names, data)


def _add_progress(source: Imported, store: Store, names: Collection[str], data: bytes) -> None:
    try:
        text = data.decode("utf-8-sig")
        state = json.loads(text)
        step = int(state["global_step"])
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(f"{store.path(TRAINER_STATE)} is truncated or damaged: {error}.") from None
    catalog = source.catalog
    if catalog.step not in (None, step):
        source.note(f"{TRAINER_STATE} is at step {step} and the engine at step {catalog.step}.")
    catalog.step = step
    args = fields(source.load("training_args.bin", store)) if "training_args.bin" in names else {}
    generators = [name for name in names if name.startswith("rng_state") and name.endswith(".pth")]
    ranks = fields(args.get("distributed_state")).get("num_processes") or len(generators)
    catalog.world_size = max(catalog.world_size, ranks)
    source.sections[sections.TRAINER] = {"state": text, "batch": _batch(source, state, args, ranks), "ranks": ranks}
    if generators:
        _add_generators(source, store, generators)


def _batch(source: Imported, state: dict[str, Any], args: dict[str, Any], ranks: int) -> dict[str, int] | None:
    keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
    per_device, accumulation, total = map(source.config.get, keys)
    if type(per_device) is type(accumulation) is type(total) is int:
        return {"per_device": per_device, "accumulation": accumulation, "replicas": total // per_device // accumulation}
    per_device, accumulation = state.get("train_batch_size"), args.get("gradient_accumulation_steps")
    if not (per_device and accumulation and ranks):
        return None
    sizes = fields(args.get("parallelism_config"))
    for key in ("tp_size", "cp_size", "sp_size"):
        ranks //= sizes.get(key) or 1
    if fields(args.get("accelerator_config")).get("split_batches"):
        ranks = 1
    devices = max(args.get("_n_gpu", 1), 1)  # DataParallel's, in one process
    return {"per_device": per_device // devices, "accumulation": accumulation, "replicas": ranks * devices}


def batch_by_epoch(saved: dict[str, Any], samples: int) -> dict[str, int] | None:
    """Sharded FSDP saves no arguments. The accumulation is the one, if only one, that puts the step at its epoch."""
    state = json.loads(saved["state"])
    per_device, ranks, step = state.get("train_batch_size"), saved.get("ranks"), state["global_step"]
    if not (per_device and ranks and state.get("epoch")):
        return None
    rounds = -(-samples // (per_device * ranks))

    def epoch(accumulation: int) -> float:
        whole, rest = divmod(step, -(-rounds // accumulation))
        return whole + rest * accumulation / rounds

    found = [n for n in range(1, min(rounds, 1 << 16) + 1) if abs(epoch(n) - state["epoch"]) < 1e-9]
    return {"per_device": per_device, "accumulation": found[0], "replicas": ranks} if len(found) == 1 else None


def _add_generators(source: Imported, store: Store, found: list[str]) -> None:
    ranks = source.catalog.world_size
    files = ["rng_state.pth"] if ranks == 1 else [f"rng_state_{rank}.pth" for rank in range(ranks)]
    if missing := [file for file in files if file not in found]:
        source.note(f"Without {some(missing)}, the random generators are not restored.")
        return
    saved = [_generator_sections(own, rank) for rank, own in enumerate(source.load_all(files, store))]
    others = source.rank_sections
    source.rank_sections = lambda rank: others(rank) | saved[rank % ranks]
    source.varies |= {Key(name, STATE) for name in saved[0] if not source.same_small(saved[0][name], saved[-1][name])}


def _generator_sections(saved: dict[str, Any], rank: int) -> dict[str, Any]:
    # A distributed run saves a list, with the generators of all the devices that the rank sees.
    return {
        sections.RNG + kind: state[rank % len(state)] if isinstance(state, list) else state
        for kind, state in saved.items()
    }
