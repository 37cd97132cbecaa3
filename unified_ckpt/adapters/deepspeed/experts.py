"""Expert parallelism: `MoE` experts by their global number, and AutoEP's under the names that it replaced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE

from unified_ckpt.adapters.deepspeed.releases import AutoEPLayer
from unified_ckpt.adapters.sharding import Block, Cut
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.geometry import Box, Shape


class _Replaced(NamedTuple):
    """What an AutoEP layer was made from. It keeps none of this itself."""

    spec: Any
    expert_shapes: dict[str, Shape]


def _remember(
    original: Callable[..., None], layer: Any, spec: Any, source_module: Any, *args: Any, **kwargs: Any
) -> None:
    experts = getattr(source_module, spec.experts_name).named_parameters()
    shapes = {name: tuple(getattr(param, "ds_shape", param.shape)) for name, param in experts}
    original(layer, spec, source_module, *args, **kwargs)
    layer._unified_replaced = _Replaced(spec, shapes)


AUTOEP_WATCHERS = [(AutoEPLayer, "__init__", _remember)] if AutoEPLayer else []


class Experts:
    def __init__(self, engine: Any) -> None:
        self._renamed: dict[str, str] = {}
        self._cutters: dict[int, Callable[[Shape], Cut]] = {}
        # The tensors that tensor parallelism leaves whole, whatever their marks.
        self.unsplit: set[int] = set()
        sizes = []
        for name, layer in engine.module.named_modules(remove_duplicate=False) if engine.has_moe_layers else ():
            prefix = plain_name(name) + "." * bool(name)
            if isinstance(layer, MoE):
                self._add_moe(prefix, layer)
            elif AutoEPLayer and isinstance(layer, AutoEPLayer):
                self._add_autoep(prefix, layer)
            else:
                continue
            sizes.append(layer.ep_size)
        self.label = "EP" + ",".join(map(str, dict.fromkeys(sizes))) if max(sizes, default=1) > 1 else ""

    def whole_name(self, name: str) -> str:
        start = name if self._renamed else ""
        while start and start not in self._renamed:
            start = start.rpartition(".")[0]
        return self._renamed[start] + name[len(start) :] if start else name

    def cut(self, tensor: torch.Tensor, shape: Shape) -> Cut | None:
        return self._cutters[id(tensor)](shape) if id(tensor) in self._cutters else None

    def _add_moe(self, prefix: str, layer: Any) -> None:
        inner, count = layer.deepspeed_moe, layer.num_local_experts
        first, experts = dist.get_rank(inner.ep_group) * count, f"{prefix}deepspeed_moe.experts.deepspeed_experts"
        self._renamed |= {f"{experts}.{n}": f"{experts}.{first + n}" for n in range(count)}
        if not layer.enable_expert_tensor_parallelism:
            self.unsplit.update(map(id, [*inner.experts.parameters(), *inner.experts.buffers()]))

    def _add_autoep(self, prefix: str, layer: Any) -> None:
        if not hasattr(layer, "_unified_replaced"):
            raise UnsupportedError(
                f"AutoEP replaced {prefix[:-1]} before unified_ckpt.enable(), and kept no record of its names. "
                "Call enable() before deepspeed.initialize()."
            )
        spec, shapes = layer._unified_replaced
        bias_owner = (
            spec.router_name if spec.e_score_correction_bias_path is None else spec.e_score_correction_bias_path
        )
        renamed = {"shared_experts": spec.shared_experts_name, "shared_experts_gate": spec.shared_experts_gate_name}
        # The router may be registered a second time, under the name that it had.
        for router in (name for name, child in layer._modules.items() if child is layer.router):
            renamed[f"{router}.gate"] = spec.router_name
            renamed[f"{router}.e_score_correction_bias"] = f"{bias_owner}.e_score_correction_bias".lstrip(".")
        self._renamed |= {prefix + new: prefix + old for new, old in renamed.items() if old}
        sources = {"w1": spec.expert_w1_name, "w2": spec.expert_w2_name, "w3": spec.expert_w3_name}
        for name, source in sources.items():
            self._cutters[id(getattr(layer.experts, name))] = partial(
                _stacked_cut,
                f"{prefix}{spec.experts_name}.",
                shapes,
                source or spec.expert_w1_name,
                source is None,
                _is_transposed(spec, shapes),
                layer.ep_rank * layer.num_local_experts,
            )


def _is_transposed(spec: Any, shapes: dict[str, Shape]) -> bool:
    if spec.expert_storage != "fused_3d" or spec.expert_w3_name is not None:
        return False
    _, rows, columns = shapes[spec.expert_w1_name]
    return shapes[spec.expert_w2_name][1:] != (columns, rows / 2)


def _stacked_cut(
    prefix: str, shapes: dict[str, Shape], source: str, second_half: bool, transposed: bool, first: int, shape: Shape
) -> Cut:
    """This rank's experts, stacked. The model had a stack or a module each, with gate and up perhaps fused."""
    count, rows, columns = shape
    row = rows if second_half else 0
    if source in shapes:
        axes = (0, 2, 1) if transposed else None
        box = Box((first, 0, row), (count, columns, rows)) if transposed else Box((first, row, 0), shape)
        return Cut(shape, (Block(prefix + source, shapes[source], box, Box.whole(shape), axes),))
    parts = []
    for number in range(count):
        name = f"{first + number}.{source}"
        name = name if name in shapes else f"{name}.weight"
        held = Box((number, 0, 0), (1, rows, columns))
        parts.append(Block(prefix + name, shapes[name], Box((row, 0), (rows, columns)), held, (1, 2)))
    return Cut(shape, tuple(parts))
