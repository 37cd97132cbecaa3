"""DTensors as cuts: FSDP2, tensor parallelism, and one over the other."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from unified_ckpt.adapters.sharding import Cut, Spans, local
from unified_ckpt.errors import UnsupportedError


def cut(name: str, tensor: DTensor, under_fsdp: bool) -> Cut:
    mesh, placements = tensor.device_mesh, tensor.placements
    axes = [axis for axis, placement in enumerate(placements) if not isinstance(placement, Replicate)]
    # FSDP's axis comes first in the mesh, but it chunks what the others have left.
    last = axes[0] if under_fsdp and len(axes) > 1 else None
    spans: dict[int, Spans] = {}
    for axis in sorted(axes, key=lambda axis: axis == last):
        placement = placements[axis]
        if not isinstance(placement, Shard | _StridedShard):
            raise UnsupportedError(f"Cannot store {name}: its placement {placement} is not supported.")
        dim = placement.dim % tensor.ndim
        blocks = 1 if axis == last else int(getattr(placement, "split_factor", 1))
        held = spans.get(dim, [range(tensor.shape[dim])])
        mine = mesh.size(axis), mesh.get_local_rank(axis)
        spans[dim] = [span for block in range(blocks) for span in _chunk(_chunk(held, blocks, block), *mine)]
    found, shape = Cut.of_spans(name, tensor.shape, spans), tuple(local(tensor).shape)
    if found.shape != shape and (found.numel or local(tensor).numel()):
        raise UnsupportedError(f"Cannot store {name}: {placements} should leave {found.shape} here, not {shape}.")
    return found


def _chunk(spans: Spans, count: int, index: int) -> Spans:
    """One piece of `torch.chunk`, which may be empty."""
    size = -(-sum(map(len, spans)) // count)
    start, kept = size * index, []
    for span in spans:
        kept.append(span[max(start, 0) : max(start + size, 0)])
        start -= len(span)
    return [span for span in kept if span] or [range(0)]


def peers(tensors: Iterable[torch.Tensor], under_fsdp: bool) -> tuple[int, int] | None:
    """The first of the ranks among which the model is split other than by FSDP, and their number."""
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            split = [not isinstance(placement, Replicate) for placement in tensor.placements]
            if sum(split) > under_fsdp:
                mesh, data_axes = tensor.device_mesh, split.index(True) + under_fsdp
                ranks = mesh.mesh[tuple(mesh.get_local_rank(axis) for axis in range(data_axes))]
                return int(ranks.min()), ranks.numel()
    return None
