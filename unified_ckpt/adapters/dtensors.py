"""DTensors as cuts: FSDP2, tensor parallelism, and one over the other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _StridedShard

from unified_ckpt.adapters.sharding import Cut, Spans, local
from unified_ckpt.errors import MismatchError, UnsupportedError
from unified_ckpt.geometry import Shape

# Each kind of placement that can be stored, and the arguments that make one.
_PLACEMENTS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Replicate": (Replicate, ()),
    "Shard": (Shard, ("dim",)),
    "_StridedShard": (_StridedShard, ("dim", "split_factor")),
    "Partial": (Partial, ("reduce_op",)),
    "_NormPartial": (_NormPartial, ("norm_type",)),
}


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


def is_replicated(tensor: DTensor) -> bool:
    return all(isinstance(placement, Replicate) for placement in tensor.placements)


def is_simply_sharded(tensor: object) -> bool:
    """Whether it is a DTensor of plain values that at most the last axis of its mesh divides, as FSDP2's does."""
    if not isinstance(tensor, DTensor) or type(local(tensor)) is not torch.Tensor:
        return False
    *others, last = tensor.placements
    return type(last) in (Replicate, Shard) and all(isinstance(placement, Replicate) for placement in others)


def sharded_dim(tensor: DTensor) -> int | None:
    """Of one that is simply sharded."""
    return getattr(tensor.placements[-1], "dim", None)


def empty(shape: Shape, dtype: torch.dtype, dim: int | None, like: DTensor) -> DTensor:
    """A simply sharded tensor on the mesh of `like`."""
    mesh, held = like.device_mesh, list(shape)
    placements: list[Any] = [Replicate()] * mesh.ndim
    if dim is not None:
        placements[-1], axis = Shard(dim), mesh.ndim - 1
        held[dim] = sum(map(len, _chunk([range(shape[dim])], mesh.size(axis), mesh.get_local_rank(axis))))
    data = torch.empty(held, dtype=dtype, device=like.device)
    return _on_mesh(data, mesh, placements, torch.Size(shape), torch.empty(shape, device="meta").stride())


def replicated(value: torch.Tensor, like: DTensor) -> DTensor:
    """A value that all ranks have, on the mesh of `like`."""
    return _on_mesh(value, like.device_mesh, [Replicate()] * like.device_mesh.ndim, value.shape, value.stride())


def describe(tensor: DTensor, path: str) -> dict[str, Any]:
    """All that `rebuild` needs beside the local tensor, as plain data."""
    placements: list[tuple[Any, ...]] = []
    for placement in tensor.placements:
        name = type(placement).__name__
        if name not in _PLACEMENTS:
            raise UnsupportedError(f"Cannot store {path}: its placement {placement} is not supported.")
        placements.append((name, {field: getattr(placement, field) for field in _PLACEMENTS[name][1]}))
    mesh = _mesh_label(tensor.device_mesh)
    return {"mesh": mesh, "placements": placements, "shape": tuple(tensor.shape), "stride": tensor.stride()}


def rebuild(data: torch.Tensor, described: Mapping[str, Any], params: Iterable[torch.Tensor]) -> DTensor:
    """On the mesh of one of the parameters."""
    meshes = (param.device_mesh for param in params if isinstance(param, DTensor))
    mesh = next((mesh for mesh in meshes if _mesh_label(mesh) == described["mesh"]), None)
    if mesh is None:
        raise MismatchError("The optimizer's state was saved on a device mesh that none of its parameters is on.")
    placements = [_PLACEMENTS[name][0](**fields) for name, fields in described["placements"]]
    return _on_mesh(data, mesh, placements, torch.Size(described["shape"]), described["stride"])


def _on_mesh(data: torch.Tensor, mesh: DeviceMesh, placements: list[Any], shape: torch.Size, stride: Any) -> DTensor:
    tensor = DTensor.from_local(data, mesh, placements, run_check=False, shape=shape, stride=stride)
    # Under CPU offload, that has moved it to the mesh's device.
    return cast(DTensor, tensor.to(data.device))


def _mesh_label(mesh: DeviceMesh) -> tuple[Shape, int]:
    """Tells the meshes of one rank apart, without listing their ranks."""
    return tuple(mesh.shape), int(mesh.mesh.max())
