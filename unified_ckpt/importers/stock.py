"""A tag folder as DeepSpeed's `save_checkpoint` writes it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from unified_ckpt.errors import CorruptCheckpointError, UnsupportedError
from unified_ckpt.fragment import ANY_FROZEN, Key
from unified_ckpt.importers import lazy, parallel, zero
from unified_ckpt.importers.base import Imported
from unified_ckpt.importers.files import Storage
from unified_ckpt.importers.pickles import fields
from unified_ckpt.importers.state import Named, Weight, publish, scheduler_section, unwrapped
from unified_ckpt.source import Adapter

MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
OPTIMIZER_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
COUNTERS = ("global_steps", "global_samples", "skipped_steps", "random_ltd", "data_sampler")
# Everything else in a model file is client state.
_OWN_KEYS = {
    *COUNTERS,
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "lr_scheduler", "sparse_tensor_module_names", "dp_world_size", "mp_world_size", "num_experts"),
    *(
        "ds_config",
        "ds_version",
        "checkpoint_parallel_dimensions",
        "universal_checkpoint_info",
        "ds_autoep_layers",
        "layered",
    ),
}
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def recognises(names: Collection[str]) -> bool:
    return any(MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name) for name in names)


def read(source: Imported, names: Collection[str]) -> None:
    if "offloaded_tensors" in names:
        raise UnsupportedError(f"{source.path} keeps its masters in NVMe swap files, which only DeepSpeed can load.")
    by_rank, stages, shards = _read_ranks(source, names)
    model, autoep = by_rank[0][0], by_rank[0][0].get("ds_autoep_layers")
    wrappers = [_read_wrappers(source, names, models[0], rank) for rank, models in enumerate(by_rank)]
    wrapper = next(iter(wrappers[0].values()), model.get("optimizer") or {})
    stage = zero.stage_of(wrapper) if wrappers[0] else 0 if wrapper else None
    source.sections |= zero.loss_scale(wrapper)
    numbered = stage == 0 and not model.get("num_experts")
    if stage == 0 and not numbered:
        source.lacks_optimizer = "Stage 0 saves the state of experts by number, in an order that the files do not give."

    def read_rank(rank: int, job: Adapter | None) -> Named:
        named, own = module_of(source, by_rank[rank]), by_rank[rank][0]
        if wrappers[rank]:
            (zero.read_stage3 if stage == 3 else zero.read_stage12)(source, named, own, wrappers[rank])
        elif numbered and not zero.read_stage0(source, named, own["optimizer"], job.group_names() if job else None):
            source.lacks_optimizer = _UNNAMED
        if own.get("lr_scheduler") and stages > 1 and named.groups:
            examples = [next(iter(group["params"]), None) for group in named.groups]
            section = scheduler_section(source, own["lr_scheduler"]) | {"groups": examples}
            source.sections[f"scheduler/{rank}" if rank else "scheduler"] = section
        drop_placeholders(source, named, own, stage)
        return named

    def settle(job: Adapter | None) -> None:
        source.lacks_optimizer = None if numbered else source.lacks_optimizer
        parts = [[read_rank(rank, job) for rank in range(shard, len(by_rank), shards)] for shard in range(shards)]
        buffers = {name for models in by_rank for name in models[0].get("buffer_names") or ()}
        joined = [parallel.join_stages(source, part, buffers) if model.get("layered") else part[0] for part in parts]
        info = model.get("universal_checkpoint_info") or {}
        named = parallel.join_shards(source, joined, info) if shards > 1 else joined[0]
        if autoep:
            live = {name: info.shape for name, info in job.describe().weights().items()} if job else {}
            named = parallel.restore_autoep(source, named, autoep, live)
        publish(source, _as_trainable(named) if named.groups is None else named)

    settle(None)
    describe(source, by_rank[0] if len(by_rank) == 1 else [model], stage)
    source.catalog.world_size *= len(by_rank)
    experts = max((len(wrappers[0]) // n for n in _counts(wrapper) if wrappers[0]), default=1)
    sizes = {"TP": shards, "PP": stages, "EP": autoep[0]["ep_size"] if autoep else experts}
    if label := " ".join(f"{kind}{size}" for kind, size in sizes.items() if size > 1):
        source.catalog.layout["model_parallel"] = label
    if numbered or autoep:
        source.settle = lambda job: settle(job) if job else None


def _read_ranks(source: Imported, names: Collection[str]) -> tuple[list[list[dict[str, Any]]], int, int]:
    """Each model-parallel rank's model files, with the layers and experts put in. Then the stages and the shards."""
    by_rank = [read_models(source, names)]
    first, seen = by_rank[0][0], max((int(m[2]) for name in names if (m := MODEL_FILE.fullmatch(name))), default=0)
    stages, shards = parallel.degrees(names, first, seen + 1)
    by_rank += [read_models(source, names, rank) for rank in range(1, stages * shards)]
    models = [models[0] for models in by_rank]
    source.require_same(
        "global_steps", {f"mp_rank_{n:02d}": model.get("global_steps") for n, model in enumerate(models)}
    )
    layered = first["module"] is None
    if ((layered or stages > 1) and not first.get("param_shapes")) or (
        shards > 1 and any(m.get("num_experts") for m in models)
    ):
        kind = "experts and tensor parallelism" if first.get("param_shapes") else "a pipeline at ZeRO stage 0"
        raise UnsupportedError(
            f"{source.path} was saved with {kind}, whose files do not say enough to be joined. Load it on the layout "
            "that saved it, and save it again with save_unified."
        )
    layers = [parallel.layer_files(source, names, models[n::shards], n) for n in range(shards)] if layered else []
    for rank, model in enumerate(models):
        model["module"] = layers[rank % shards] if layered else model["module"]
        # Only the first rank records the ties.
        model["shared_params"] = first.get("shared_params")
        if model.get("num_experts") and not _is_stage3(source):
            model["module"] |= parallel.expert_files(source, model, rank)
    first["layered"] = layered or stages > 1
    return by_rank, stages, shards


_UNNAMED = (
    "Stage 0 saves optimizer state by number, and the shapes and values in the file fit the parameters in no one "
    "way. A job with the same parameter groups can load it, and then save it with names."
)


def read_models(source: Imported, names: Collection[str], mp_rank: int = 0) -> list[dict[str, Any]]:
    """The model file of a model-parallel rank or, in stage 3, that of each of its data-parallel ranks."""
    kinds = {match[1] is not None for name in names if (match := MODEL_FILE.fullmatch(name))}
    if len(kinds) > 1:
        raise CorruptCheckpointError(
            f"{source.path} mixes files from different saves: it has the model files of stage 3 and of another stage."
        )
    suffix = f"mp_rank_{mp_rank:02d}_model_states.pt"
    if True not in kinds:
        return [source.load(suffix)]
    first = source.load(f"zero_pp_rank_0_{suffix}")
    files = [f"zero_pp_rank_{rank}_{suffix}" for rank in range(first["dp_world_size"])]
    models = [first, *source.load_all(files[1:])]
    for key in ("global_steps", "dp_world_size"):
        source.require_same(key, {file: model[key] for file, model in zip(files, models)})
    return models


def module_of(source: Imported, models: Sequence[dict[str, Any]]) -> Named:
    """Everything as frozen or as a buffer, until the optimizer's files say otherwise."""
    model, named = models[0], Named()
    named.take_module(model["module"] or {}, "frozen")
    for name in set(model.get("buffer_names") or ()) & named.weights.keys():
        named.weights[name] = named.weights[name]._replace(role="buffer")
    stage3 = _is_stage3(source)
    for alias, name in (model.get("shared_params") or {}).items():
        weight = named.weights.get(alias)
        # Below stage 3, DeepSpeed finds ties by address, which all empty parameters share.
        if weight and (stage3 or weight.tensor.numel or any(name in shapes for shapes in model["param_shapes"])):
            named.aliases[alias] = name
            named.weights.setdefault(name, named.weights.pop(alias))
    for name, shape in (model.get("frozen_param_shapes") or {}).items() if stage3 else ():
        pieces = [other["frozen_param_fragments"][name] for other in models]
        flat = lazy.joined([piece.reshape((piece.numel,)) for piece in pieces])
        named.weights[name] = Weight(flat.take(0, shape), "frozen")
    return named


def drop_placeholders(source: Imported, named: Named, model: dict[str, Any], stage: int | None) -> None:
    """Record the frozen weights that `exclude_frozen_parameters` left out, whose names are not in the files."""
    listed = {name for shapes in model.get("param_shapes") or () for name in shapes}
    frozen = model.get("frozen_param_shapes") or ()
    for name, weight in list(named.weights.items()) if _is_stage3(source) else ():
        if weight.role == "frozen" and getattr(weight.tensor, "shape", None) == (0,) and name not in frozen:
            named.omitted |= {name} - listed
            del named.weights[name]
    adapter = any(".lora_" in name for name in named.weights) and not any(".base_layer." in n for n in named.weights)
    if (stage in (2, 3) and model.get("frozen_param_shapes", {}) is None) or adapter:
        named.omitted.add(ANY_FROZEN)


def describe(source: Imported, models: Sequence[dict[str, Any]], stage: int | None) -> None:
    """The layout and the small state. In stage 3, each rank has its own client state and buffers."""
    model, catalog = models[0], source.catalog
    catalog.step, catalog.world_size = model.get("global_steps"), model.get("dp_world_size", 1)
    dtypes = [info.training_dtype or info.dtype for info in catalog.weights().values() if info.role == "parameter"]
    catalog.layout = {"backend": "DeepSpeed" if stage is None else f"DeepSpeed ZeRO-{stage}"}
    if dtypes and dtypes[0] in _PRECISIONS:
        catalog.layout["precision"] = _PRECISIONS[dtypes[0]]
    catalog.layout["release"] = str(model.get("ds_version", "unknown"))
    source.config = fields(model.get("ds_config"))
    source.sections["engine"] = {key: model[key] for key in COUNTERS if model.get(key) is not None}
    if model.get("lr_scheduler") is not None:
        source.sections.setdefault("scheduler", scheduler_section(source, model["lr_scheduler"]))

    def own(rank: int) -> dict[str, Any]:
        state = models[rank % len(models)]
        return {"client_state": {key: value for key, value in state.items() if key not in _OWN_KEYS}}

    source.rank_sections = own
    for name in (
        (name for name in model["buffer_names"] if Key(unwrapped(name)) in source.tensors) if models[1:] else ()
    ):
        copies = [other["module"][name] for other in models]
        if len({tensor.elements.member.crc for tensor in copies if isinstance(tensor.elements, Storage)}) > 1:
            source.copies[Key(unwrapped(name))] = copies
            source.varies.add(Key(unwrapped(name)))


def _read_wrappers(source: Imported, names: Collection[str], model: dict[str, Any], mp_rank: int) -> zero.ByFile:
    """What each rank's optimizer wrapper saved. Empty if there are no optimizer files."""
    prefixes = {match[1] or "" for name in names if (match := OPTIMIZER_FILE.fullmatch(name))}
    if len(prefixes) > 1:
        raise CorruptCheckpointError(
            f"{source.path} mixes files from different saves: it has optimizer files with and without `bf16_`."
        )
    if not prefixes and not _is_stage3(source):
        if model.get("param_shapes") and not model.get("optimizer"):
            source.lacks_optimizer = (
                "Its optimizer files (*zero_pp_rank_N_mp_rank_00_optim_states.pt) are missing, so only the "
                "weights in training precision are left."
            )
        return {}
    prefix = (
        prefixes.pop() if prefixes else "bf16_" * bool(fields(fields(model["ds_config"]).get("bf16")).get("enabled"))
    )
    files = [
        f"{prefix}zero_pp_rank_{rank}_mp_rank_{mp_rank:02d}_optim_states.pt" for rank in range(model["dp_world_size"])
    ]
    wrappers = {file: saved["optimizer_state_dict"] for file, saved in zip(files, source.load_all(files))}
    counts = {file: max(_counts(wrapper)) for file, wrapper in wrappers.items()}
    source.require_same("the number of ranks", {"the model file": len(files)} | counts)
    source.require_same("the stage", {file: zero.stage_of(wrapper) for file, wrapper in wrappers.items()})
    if (zero.stage_of(wrappers[files[0]]) == 3) != _is_stage3(source):
        raise CorruptCheckpointError(f"{source.path} mixes files from different saves: {files[0]} is of another stage.")
    return wrappers


def _counts(wrapper: dict[str, Any]) -> list[int]:
    """Over how many ranks each group is cut."""
    count = wrapper.get("partition_count", 1)
    return count if isinstance(count, list) else [count]


def _is_stage3(source: Imported) -> bool:
    return source.files[0].name.startswith("zero_pp_rank")


def _as_trainable(named: Named) -> Named:
    """Without the optimizer's word, nothing is known to be frozen."""
    named.weights = {n: w._replace(role="parameter") if w.role == "frozen" else w for n, w in named.weights.items()}
    return named
