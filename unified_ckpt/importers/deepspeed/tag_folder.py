"""A tag folder as DeepSpeed's `save_checkpoint` writes it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from unified_ckpt.conventions import sections
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.fragment import ANY_FROZEN, Key
from unified_ckpt.importers.deepspeed import experts, parallel, zero
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.files import Storage
from unified_ckpt.importers.toolkit.pickles import fields
from unified_ckpt.importers.toolkit.state import Named, Weight, precision, publish, scheduler_section
from unified_ckpt.source import Adapter

MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
OPTIMIZER_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "random_ltd", "data_sampler")
# Everything else in a model file is client state.
_OWN_KEYS = {
    *_COUNTERS,
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "lr_scheduler", "sparse_tensor_module_names", "dp_world_size", "mp_world_size", "num_experts"),
    *("ds_config", "ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    *("ds_autoep_layers", "layered"),
}
_UNNAMED = (
    "Stage 0 saves optimizer state by number, and the shapes and values in the file fit the parameters in no one "
    "way. A job with the same parameter groups can load it, and then save it with names."
)


def recognises(names: Collection[str]) -> bool:
    return any(MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name) for name in names)


def read(source: Imported, names: Collection[str]) -> None:
    if "offloaded_tensors" in names:
        raise UnsupportedError(f"{source.path} keeps its masters in NVMe swap files, which only DeepSpeed can load.")
    by_rank, stages, shards = _read_ranks(source, names)
    wrappers = [_read_wrappers(source, names, models[0], rank) for rank, models in enumerate(by_rank)]
    job = _SavedJob(source, by_rank, wrappers, stages, shards)
    source.sections |= zero.loss_scale(job.wrapper)
    if job.stage == 0 and not job.numbered:
        source.lacks_optimizer = "Stage 0 saves the state of experts by number, in an order that the files do not give."
    job.publish(None)
    describe(source, by_rank[0] if len(by_rank) == 1 else [job.model], job.stage)
    source.catalog.world_size *= len(by_rank)
    if label := job.model_parallel():
        source.catalog.layout["model_parallel"] = label
    if job.numbered or job.autoep:
        source.settle = lambda live: job.publish(live) if live else None


class _SavedJob:
    """The model files and the optimizer wrappers of each model-parallel rank."""

    def __init__(
        self, source: Imported, models: list[list[Any]], wrappers: list[zero.ByFile], stages: int, shards: int
    ) -> None:
        self.source = source
        # By model-parallel rank: the model files (in stage 3, one for each data-parallel rank) and the wrappers.
        self.models, self.wrappers = models, wrappers
        # The numbers of pipeline stages and of tensor-parallel ranks.
        self.stages, self.shards = stages, shards
        self.model = models[0][0]
        self.autoep = self.model.get("ds_autoep_layers")
        self.wrapper = next(iter(wrappers[0].values()), self.model.get("optimizer") or {})
        # The ZeRO stage. It is not known if no optimizer was saved.
        self.stage: int | None = None
        if self.wrapper:
            self.stage = zero.stage_of(self.wrapper) if wrappers[0] else 0
        # Whether the optimizer's state has numbers in place of names.
        self.numbered = self.stage == 0 and not self.model.get("num_experts")

    def model_parallel(self) -> str:
        if self.autoep:
            expert_ranks = self.autoep[0]["ep_size"]
        else:
            expert_ranks = len(self.wrappers[0]) // min(zero.counts(self.wrapper))
        sizes = {"TP": self.shards, "PP": self.stages, "EP": expert_ranks}
        return " ".join(f"{kind}{size}" for kind, size in sizes.items() if size > 1)

    def publish(self, live: Adapter | None) -> None:
        source = self.source
        if self.numbered:
            source.lacks_optimizer = None  # with the live job, the names may now be found
        buffers = {name for models in self.models for name in models[0].get("buffer_names") or ()}
        joined = []
        for shard in range(self.shards):
            stages = [self._named(rank, live) for rank in range(shard, len(self.models), self.shards)]
            joined.append(parallel.join_stages(source, stages, buffers) if self.model.get("layered") else stages[0])
        info = self.model.get("universal_checkpoint_info") or {}
        named = parallel.join_shards(source, joined, info) if self.shards > 1 else joined[0]
        if self.autoep:
            shapes = {name: info.shape for name, info in live.describe().weights().items()} if live else {}
            named = experts.restore_autoep(source, named, self.autoep, shapes)
        publish(source, _as_trainable(named) if named.groups is None else named)

    def _named(self, rank: int, live: Adapter | None) -> Named:
        source, own = self.source, self.models[rank][0]
        named = module_of(source, self.models[rank])
        if self.wrappers[rank]:
            read_zero = zero.read_stage3 if self.stage == 3 else zero.read_stage12
            read_zero(source, named, own, self.wrappers[rank])
        elif self.numbered:
            live_groups = live.group_names() if live else None
            if not zero.read_stage0(source, named, own["optimizer"], live_groups):
                source.lacks_optimizer = _UNNAMED
        if own.get("lr_scheduler") and self.stages > 1 and named.groups:
            examples = [next(iter(group["params"]), None) for group in named.groups]
            section = scheduler_section(source, own["lr_scheduler"]) | {"groups": examples}
            source.sections[f"{sections.SCHEDULER}/{rank}" if rank else sections.SCHEDULER] = section
        drop_placeholders(source, named, own, self.stage)
        return named


def _read_ranks(source: Imported, names: Collection[str]) -> tuple[list[list[dict[str, Any]]], int, int]:
    """Each model-parallel rank's model files, with the layers and experts put in. Then the stages and the shards."""
    by_rank = [read_models(source, names)]
    first = by_rank[0][0]
    stages, shards = parallel.degrees(names, first, count_model_parallel_ranks(names))
    by_rank += [read_models(source, names, rank) for rank in range(1, stages * shards)]
    models = [models[0] for models in by_rank]
    source.require_same(
        "global_steps", {f"mp_rank_{n:02d}": model.get("global_steps") for n, model in enumerate(models)}
    )
    layered = first["module"] is None
    unnamed_pipeline = (layered or stages > 1) and not first.get("param_shapes")
    split_experts = shards > 1 and any(model.get("num_experts") for model in models)
    if unnamed_pipeline or split_experts:
        kind = "a pipeline at ZeRO stage 0" if unnamed_pipeline else "experts and tensor parallelism"
        raise UnsupportedError(
            f"{source.path} was saved with {kind}, whose files do not say enough to be joined. Load it on the layout "
            "that saved it, and save it again with save_unified."
        )
    layers = [parallel.layer_files(source, names, models[n::shards], n) for n in range(shards)] if layered else []
    for rank, model in enumerate(models):
        model["module"] = layers[rank % shards] if layered else model["module"]
        # Only the first rank records the ties.
        model["shared_params"] = first.get("shared_params")
        if model.get("num_experts") and not is_stage3(source):
            model["module"] |= experts.read_files(source, model, rank)
    first["layered"] = layered or stages > 1
    return by_rank, stages, shards


def count_model_parallel_ranks(names: Collection[str]) -> int:
    return 1 + max((int(match[2]) for name in names if (match := MODEL_FILE.fullmatch(name))), default=0)


def read_models(source: Imported, names: Collection[str], mp_rank: int = 0) -> list[dict[str, Any]]:
    """The model file of a model-parallel rank or, in stage 3, that of each of its data-parallel ranks."""
    of_stage3 = [match[1] is not None for name in names if (match := MODEL_FILE.fullmatch(name))]
    if any(of_stage3) and not all(of_stage3):
        raise source.mixed("it has the model files of stage 3 and of another stage.")
    suffix = f"mp_rank_{mp_rank:02d}_model_states.pt"
    if not any(of_stage3):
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
    stage3 = is_stage3(source)
    for alias, name in (model.get("shared_params") or {}).items():
        weight = named.weights.get(alias)
        # Below stage 3, DeepSpeed finds ties by address, which all empty parameters share.
        if weight and (stage3 or weight.tensor.numel or any(name in shapes for shapes in model["param_shapes"])):
            named.aliases[alias] = name
            named.weights.setdefault(name, named.weights.pop(alias))
    for name, shape in (model.get("frozen_param_shapes") or {}).items() if stage3 else ():
        pieces = [other["frozen_param_fragments"][name] for other in models]
        flat = lazy.joined([piece.flat() for piece in pieces])
        named.weights[name] = Weight(flat.take(0, shape), "frozen")
    return named


def drop_placeholders(source: Imported, named: Named, model: dict[str, Any], stage: int | None) -> None:
    """Record the frozen weights that `exclude_frozen_parameters` left out, whose names are not in the files."""
    listed = {name for shapes in model.get("param_shapes") or () for name in shapes}
    frozen = model.get("frozen_param_shapes") or ()
    for name, weight in list(named.weights.items()) if is_stage3(source) else ():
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
    catalog.layout |= precision(dtypes[0]) if dtypes else {}
    catalog.layout["release"] = str(model.get("ds_version", "unknown"))
    source.config = fields(model.get("ds_config"))
    source.sections[sections.ENGINE] = counters(model)
    if model.get("lr_scheduler") is not None:
        source.sections.setdefault(sections.SCHEDULER, scheduler_section(source, model["lr_scheduler"]))

    def own(rank: int) -> dict[str, Any]:
        state = models[rank % len(models)]
        return {sections.CLIENT_STATE: {key: value for key, value in state.items() if key not in _OWN_KEYS}}

    source.rank_sections = own
    if len(models) > 1:
        _add_differing_buffers(source, models)


def _add_differing_buffers(source: Imported, models: Sequence[dict[str, Any]]) -> None:
    """The checksums tell whether the ranks' copies differ, with no need to read them."""
    for name in models[0]["buffer_names"]:
        key = Key(plain_name(name))
        copies = [model["module"][name] for model in models] if key in source.tensors else []
        if len({tensor.elements.member.crc for tensor in copies if isinstance(tensor.elements, Storage)}) > 1:
            source.copies[key] = copies
            source.varies.add(key)


def counters(model: dict[str, Any]) -> dict[str, Any]:
    return {key: model[key] for key in _COUNTERS if model.get(key) is not None}


def optimizer_files(prefix: str, ranks: int, mp_rank: int) -> list[str]:
    return [f"{prefix}zero_pp_rank_{rank}_mp_rank_{mp_rank:02d}_optim_states.pt" for rank in range(ranks)]


def _read_wrappers(source: Imported, names: Collection[str], model: dict[str, Any], mp_rank: int) -> zero.ByFile:
    """What each rank's optimizer wrapper saved. Empty if there are no optimizer files."""
    prefixes = {match[1] or "" for name in names if (match := OPTIMIZER_FILE.fullmatch(name))}
    if len(prefixes) > 1:
        raise source.mixed("it has optimizer files with and without `bf16_`.")
    if not prefixes and not is_stage3(source):
        if model.get("param_shapes") and not model.get("optimizer"):
            source.lacks_optimizer = (
                "Its optimizer files (*zero_pp_rank_N_mp_rank_00_optim_states.pt) are missing, so only the "
                "weights in training precision are left."
            )
        return {}
    if prefixes:
        prefix = prefixes.pop()
    else:  # so that the error names the files that are missing
        prefix = "bf16_" if fields(fields(model["ds_config"]).get("bf16")).get("enabled") else ""
    files = optimizer_files(prefix, model["dp_world_size"], mp_rank)
    wrappers = zero.read_wrappers(source, files)
    counts = {file: max(zero.counts(wrapper)) for file, wrapper in wrappers.items()}
    source.require_same("the number of ranks", {"the model file": len(files)} | counts)
    source.require_same("the stage", {file: zero.stage_of(wrapper) for file, wrapper in wrappers.items()})
    if (zero.stage_of(wrappers[files[0]]) == 3) != is_stage3(source):
        raise source.mixed(f"{files[0]} is of another stage.")
    return wrappers


def is_stage3(source: Imported) -> bool:
    return source.files[0].name.startswith("zero_pp_rank")


def _as_trainable(named: Named) -> Named:
    """Without the optimizer's word, nothing is known to be frozen."""
    named.weights = {n: w._replace(role="parameter") if w.role == "frozen" else w for n, w in named.weights.items()}
    return named
