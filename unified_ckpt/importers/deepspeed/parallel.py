"""Stock DeepSpeed's pipeline stages and tensor-parallel shards, joined under the live adapters' names."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from unified_ckpt.conventions.optimizers import merge_groups
from unified_ckpt.errors import UnsupportedError, some
from unified_ckpt.geometry import strided_boxes
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.state import Named, same_start

_LAYER_FILE = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_LITERAL = re.compile(r"\^(\w|\\\.)*\$")  # AutoTP lists every name, which is too many to compile
_SAMPLE = 1 << 14  # elements by which copies are compared


def degrees(names: Collection[str], model: dict[str, Any], seen: int) -> tuple[int, int]:
    """The numbers of stages and of tensor-parallel ranks. `seen` is the count of model-parallel ranks with files."""
    if recorded := model.get("checkpoint_parallel_dimensions"):
        return recorded["pp_degree"], recorded["tp_degree"]
    if model["module"] is not None:
        return 1, seen
    shards = 1 + max((int(match[2] or 0) for name in names if (match := _LAYER_FILE.fullmatch(name))), default=0)
    return -(-seen // shards), shards


def layer_files(
    source: Imported, names: Collection[str], stages: Sequence[dict[str, Any]], shard: int
) -> dict[str, Any]:
    """One tensor-parallel rank's state dict of a whole pipeline."""
    found = [match for name in names if (match := _LAYER_FILE.fullmatch(name))]
    trained = (name.partition(".")[0] for model in stages for shapes in model["param_shapes"] for name in shapes)
    layers = sorted({int(match[1]) for match in found} | {int(layer) for layer in trained if layer.isdigit()})
    middle = f"-model_{shard:02d}" if any(match[2] for match in found) else ""
    loaded = source.load_all([f"layer_{layer:02d}{middle}-model_states.pt" for layer in layers])
    return {f"{layer}.{name}": value for layer, state in zip(layers, loaded) for name, value in state.items()}


def join_stages(source: Imported, stages: Sequence[Named], buffers: Collection[str]) -> Named:
    whole = Named()
    for stage in stages:
        whole.aliases |= stage.aliases
        whole.extra |= stage.extra
        whole.cut_state |= stage.cut_state
        whole.omitted |= stage.omitted
        for name, weight in stage.weights.items():
            known = whole.weights.setdefault(name, weight)
            if weight.role == known.role == "parameter" and not same_start(weight.tensor, known.tensor, _SAMPLE):
                raise UnsupportedError(f"{source.path} has copies of {name} that differ among its pipeline stages.")
            # Every stage lists every layer, and only the one that trains a weight has its master.
            if weight.role == "parameter" and known.role != "parameter":
                whole.weights[name] = weight
        whole.state = stage.state | whole.state
    if stages[0].groups is not None:
        whole.groups = merge_groups((None, group) for stage in stages for group in stage.groups or [])
    _drop_tied_copies(whole)
    whole.weights |= {name: whole.weights[name]._replace(role="buffer") for name in whole.weights.keys() & buffers}
    return whole


def _drop_tied_copies(named: Named) -> None:
    """A tied layer is saved under the number of each use, and only its values link that to its key."""
    weights = named.weights
    dtype = next((weight.training_dtype for weight in weights.values() if weight.training_dtype), None)
    for tied in [name for name in weights if name.startswith("tied_modules.")]:
        _, key, rest = tied.split(".", 2)
        weights[tied] = weights[tied]._replace(training_dtype=dtype)
        for name in [name for name in weights if re.fullmatch(rf"\d+\.{re.escape(rest)}", name)]:
            if weights[name].role != "parameter" and same_start(weights[tied].tensor, weights[name].tensor, _SAMPLE):
                layer = name.removesuffix(rest)
                for entry in [entry for entry in weights if entry.startswith(layer)]:
                    weights.setdefault(f"tied_modules.{key}.{entry.removeprefix(layer)}", weights.pop(entry))


def join_shards(source: Imported, shards: Sequence[Named], info: dict[str, Any]) -> Named:
    """By the maps that AutoTP records, or by the patterns of `universal_checkpoint_info`."""
    whole = replace(shards[0], weights={}, state={})
    described = any(key.endswith("_patterns") or key == "affine_map" for key in info)
    odd = [name for shard in shards for name in shard.weights.keys() ^ shards[0].weights.keys()]
    # A row-parallel bias may be on the first rank alone.
    replicated = info.get("tp_replicated_parameter_patterns") or ()
    odd = [name for name in odd if name not in shards[0].weights or not any(re.match(p, name) for p in replicated)]
    if odd or not described:
        raise UnsupportedError(
            f"{source.path} was saved with tensor parallelism, and does not say how "
            f"{some(odd or shards[0].weights)} are split. Load it on the layout that saved it, and "
            "save it again with save_unified."
        )
    drifted = []
    for name, weight in shards[0].weights.items():
        holders = [shard for shard in shards if name in shard.weights]
        copies = [shard.weights[name].tensor for shard in holders]
        same = all(same_start(copy, copies[0], _SAMPLE) for copy in copies[1:])
        tensor = copies[0] if weight.role == "buffer" else _joined(source, name, copies, info)
        if not same and tensor.shape == copies[0].shape and all(copy.numel for copy in copies):
            drifted.append(name)
        whole.weights[name] = weight._replace(tensor=tensor)
        for slot, value in shards[0].state.get(name, {}).items():
            split = isinstance(value, Lazy) and slot != "step" and value.shape == copies[0].shape
            # With more ranks than heads, some shares are empty, and those are in no optimizer.
            parts = [shard.state[name][slot] if copy.numel else copy for shard, copy in zip(holders, copies)]
            whole.state.setdefault(name, {})[slot] = _joined(source, name, parts, info) if split else value
    if drifted:
        source.note(f"The tensor-parallel ranks' copies of {some(drifted)} differ, and are made one.")
    return whole


def _matched(name: str, patterns: Collection[str]) -> str | None:
    if (exact := f"^{re.escape(name)}$") in patterns:
        return exact
    return next((p for p in patterns if not _LITERAL.fullmatch(p) and re.match(p, name)), None)


def _joined(source: Imported, name: str, parts: list[Lazy], info: dict[str, Any]) -> Lazy:
    maps = info.get("affine_map", {"version": 1, "params": {}})
    if pattern := _matched(name, maps["params"]):
        found = _mapped(maps["params"][pattern], parts) if maps["version"] == 1 else None
    else:
        found = _by_patterns(name, parts, info)
    if found is None:
        raise UnsupportedError(f"{source.path} was saved with tensor parallelism, and has no usable map of {name}.")
    return found


def _by_patterns(name: str, parts: list[Lazy], info: dict[str, Any]) -> Lazy | None:
    def listed(key: str) -> bool:
        return bool(_matched(name, info.get(key) or ()))

    if listed("autotp_unsupported_parameter_patterns"):
        return None
    if listed("tp_replicated_parameter_patterns"):
        return parts[0]
    if listed("parameter_to_average_patterns"):
        return lazy.mean(parts)
    if listed("parameter_with_2_sub_params_cat_dim_0"):
        return _interleaved(parts, 0, [[part.shape[0] // 2 for part in parts]] * 2)
    for fused in info.get("parameter_with_sub_params") or ():
        if pattern := _matched(name, fused["patterns"]):
            dim, recorded = fused["partition_dim"], info.get("sub_param_shard_widths", {}).get(pattern)
            sizes = fused["shape"][dim]
            if isinstance(sizes, int):  # that many sub-parameters of equal size
                sizes = [parts[0].shape[dim] * len(parts) // sizes] * sizes
            widths = recorded or [[size // len(parts)] * len(parts) for size in sizes]
            return _interleaved(parts, dim, widths) if len(fused["shape"]) == len(parts[0].shape) else None
    whole = lazy.cat(parts, int(listed("parameter_with_row_parallelism_patterns")))
    return whole.narrow(0, 0, info["original_vocab_size"]) if listed("vocabulary_parameter_patterns") else whole


def _interleaved(parts: list[Lazy], dim: int, widths: Sequence[Sequence[int]]) -> Lazy:
    """Each rank holds its share of every sub-parameter, such as query, key and value, one after another."""
    if [sum(column) for column in zip(*widths)] != [part.shape[dim] for part in parts]:
        raise ValueError(f"shards of the widths {widths} do not have the shape {parts[0].shape}")
    pieces, taken = [], [0] * len(parts)
    for by_rank in widths:
        for rank, (part, width) in enumerate(zip(parts, by_rank)):
            pieces.append(part.narrow(dim, taken[rank], width))
            taken[rank] += width
    return lazy.cat(pieces, dim)


def _mapped(mapping: dict[str, Any], parts: list[Lazy]) -> Lazy | None:
    """By one of AutoTP's affine maps, whose logical shape may split the tensor's first dimension into several."""
    logical = mapping["logical_shape"]
    blocks: dict[Any, Lazy] = {}
    leading = len(logical) - len(parts[0].shape) + 1
    shape = (math.prod(logical[:leading]), *logical[leading:]) if logical else ()
    for rank, part in enumerate(parts):
        held = mapping["ranks"][rank]
        fits = math.prod(held["shard_shape"]) == part.numel and tuple(held["shard_shape"][leading:]) == part.shape[1:]
        if not fits or any("scale" in piece for piece in held["pieces"]):
            return None
        for piece in held["pieces"]:
            for box, local in strided_boxes(shape, part.shape, piece["shape"], piece["source"], piece["dest"]):
                blocks.setdefault(box, part.region(local))
    return lazy.assembled(shape, list(blocks.items()))
