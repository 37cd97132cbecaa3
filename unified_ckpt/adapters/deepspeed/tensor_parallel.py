"""Tensor parallelism in an engine: AutoTP's maps, and hand-split layers under an `mpu`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank, bwc_tensor_model_parallel_world_size

from unified_ckpt.adapters import splits
from unified_ckpt.adapters.deepspeed import releases
from unified_ckpt.adapters.sharding import Block, Cut
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.geometry import Box, Shape, strided_boxes

_META = "ds_autotp_universal_checkpoint_meta"
# They inherit a map that does not describe what they do: cut the other dimension, transpose, or scale the bias.
_MISDESCRIBED = ("conv_LinearLayer", "Conv_LinearALlreduce", "Yuan_LinearAllreduce")


class TensorParallel:
    def __init__(self, engine: Any, unsplit: Collection[int]) -> None:
        model, self._unsplit = engine.module, unsplit
        self._place = splits.place_of(model) or _place_in(engine)
        self._rules = splits.rules_of(model)
        self._layers = {
            id(param): module
            for module in model.modules()
            if hasattr(module, "tp_index")
            for param in module.parameters(recurse=False)
        }
        self.label = f"TP{self._place.size}" if self._place.size > 1 else ""
        if self.label:
            splits.refuse_unmarked_biases(model, self._rules)

    def cut(self, name: str, tensor: torch.Tensor, shape: Shape) -> Cut:
        rule, layer = self._rules.get(id(tensor)), self._layers.get(id(tensor))
        if rule is None and layer is not None:
            if rule := releases.unmapped_split(layer, tensor):
                return splits.cut(name, tensor, shape, rule, splits.Place(layer.tp_index, layer.tp_world_size))
            if hasattr(tensor, _META) or hasattr(tensor, "ds_is_replaced_module"):
                return _autotp_cut(name, shape, getattr(tensor, _META, {}), layer)
        return splits.cut(name, tensor, shape, rule, splits.Place() if id(tensor) in self._unsplit else self._place)


def _place_in(engine: Any) -> splits.Place:
    # Ulysses reports its sequence group as the model-parallel one, but splits no parameter.
    if engine.mp_world_size == 1 or hasattr(engine.mpu, "initialize_sequence_parallel"):
        return splits.Place()
    return splits.Place(bwc_tensor_model_parallel_rank(engine.mpu), bwc_tensor_model_parallel_world_size(engine.mpu))


def _autotp_cut(name: str, shape: Shape, meta: dict[str, Any], layer: Any) -> Cut:
    if layer.tp_world_size == 1:
        return Cut.whole(name, shape)
    mapping, reason = map(meta.get("conversion", {}).get, ("affine_map", "unsupported_reason"))
    if mapping and type(layer).__name__ not in _MISDESCRIBED:
        whole, pieces = tuple(meta["original_shape"]), mapping["ranks"][layer.tp_index]["pieces"]
        boxes = (pair for p in pieces for pair in strided_boxes(whole, shape, p["shape"], p["source"], p["dest"]))
        parts = [Block(name, whole, box, local) for box, local in boxes]
        nothing = Box.whole((0,) * len(shape))
        found = Cut(shape, tuple(parts) or (Block(name, whole, nothing, nothing),))
        inside = all(Box.whole(shape).overlap(part.local) == part.local for part in parts)
        if inside and not found.padded and not any("scale" in piece for piece in pieces):
            return found
    raise UnsupportedError(
        f"Cannot tell how {name} is split: {reason or f'AutoTP gives no usable map for a {type(layer).__name__}'}. "
        "Split it with a `partition_config`, or say how it is cut with "
        f'unified_ckpt.declare_splits(engine.module, {{"{name}": unified_ckpt.Split(dim=...)}}).'
    )
