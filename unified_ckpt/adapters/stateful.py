"""Any object with `state_dict()` and `load_state_dict()`, such as an exponential moving average of the weights.

Its tensors are stored as weights, named by their paths in the state dict, so that they stream to storage, can be
opened by name, and reshard if they are DTensors. All else is one section of small state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from unified_ckpt.adapters.pytorch import TorchJob
from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.errors import MismatchError, UnsupportedError, some
from unified_ckpt.source import Match, Request, Source, advise

SECTION = "object"
# The keys and indexes that lead to a value.
Path = tuple[Any, ...]


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(thing, method, None)) for method in ("state_dict", "load_state_dict"))


class StatefulJob(TorchJob):
    """The object's tensors, as the buffers of a module that is made for one save or load."""

    def __init__(self, owner: Any, tensors: dict[str, torch.Tensor], section: dict[str, Any]) -> None:
        holder = torch.nn.Module()
        holder._buffers.update(tensors)  # `register_buffer` refuses dots
        super().__init__(holder, None, None, None)
        self._owner, self._tensors, self._section = owner, tensors, section
        self._sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())

    @classmethod
    def to_save(cls, comm: RankGroup, owner: Any) -> StatefulJob:
        state = owner.state_dict()
        found = dict(_tensors_in(state))
        if any(tensor.shape == (0,) for tensor in found.values()):
            _refuse_partitioned_modules(owner)
        paths = {_name_of(path): path for path, tensor in found.items() if tensor.layout == torch.strided}
        forms = comm.distinct([(name, tuple(found[p].shape), str(found[p].dtype)) for name, p in paths.items()])[0]
        # A tensor that some rank lacks, or holds in another shape, stays in that rank's own section.
        shared = {name for name, *_ in set(forms[0]).intersection(*forms[1:])}
        paths = {name: path for name, path in paths.items() if name in shared}
        taken = set(paths.values())
        rest = _mapped(state, lambda path, value: None if path in taken else value)
        section = {"state": rest, "paths": paths, "uneven": len(forms) > 1}
        return cls(owner, {name: found[path].detach() for name, path in paths.items()}, section)

    @classmethod
    def to_load(cls, comm: RankGroup, owner: Any, source: Source, request: Request) -> StatefulJob:
        """The saved state decides which tensors there are. The live one only says where each should be."""
        section = source.states().get(SECTION)
        if section is None:
            raise MismatchError(f"{source.label} is a model. Give a module or an engine for it, as when it was saved.")
        stored = source.catalog.weights()
        resharded = source.catalog.world_size != comm.size and request.rank_state != "first"
        if resharded and (obstacle := reshard_obstacle(source)):
            advice = advise(request.spelling.first_rank_state, "To give all ranks the first rank's, {}.")
            raise MismatchError(f"{source.label} {obstacle}{advice}")
        live, tensors = dict(_tensors_in(owner.state_dict())), {}
        for name, path in section["paths"].items():
            like, info = live.get(path), stored[name]
            if isinstance(like, DTensor):
                tensors[name] = torch.empty_like(like.detach())
            else:
                device = "cpu" if like is None or like.is_meta else like.device
                tensors[name] = torch.empty(info.shape, dtype=info.dtype, device=device)
        return cls(owner, tensors, section)

    def layout(self) -> dict[str, str]:
        return super().layout() | {"backend": type(self._owner).__name__}

    def small_state(self) -> dict[str, Any]:
        return {SECTION: self._section}

    def finish_load(self, match: Match) -> None:
        section = match.states[SECTION]
        loaded = {path: self._tensors[name] for name, path in section["paths"].items()}
        self._owner.load_state_dict(_mapped(section["state"], loaded.get))


def reshard_obstacle(source: Source) -> str | None:
    """If the source is such an object, and its state ties it to its rank count: the end of a sentence that says so."""
    section, stored = source.section(SECTION), source.catalog.weights()
    own = [key.name for key in source.varies if key.name in stored and stored[key.name].dtype.is_floating_point]
    if section is None or not (own or section["uneven"]):
        return None
    return (
        f"holds other tensors on each of its {source.catalog.world_size} ranks"
        f"{f' ({some(sorted(own))})' if own else ''}, so it resumes only on as many."
    )


def _refuse_partitioned_modules(owner: Any) -> None:
    """The state dict of such a module has empty tensors, which would be saved and loaded without complaint."""
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, torch.nn.Module) and any(hasattr(param, "ds_tensor") for param in value.parameters()):
            raise UnsupportedError(
                f"Cannot store the {type(owner).__name__}: ZeRO-3 has partitioned its {name!r}, so its state dict "
                "is empty. Give that module or engine as the part."
            )


def _name_of(path: Path) -> str:
    return plain_name(".".join(map(str, path))) or "value"


def _tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if hasattr(value, "ds_tensor"):
            raise UnsupportedError(
                f"Cannot store {_name_of(path)}: ZeRO-3 has partitioned it. Give its module or engine as the part."
            )
        yield path, value
    elif isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield from _tensors_in(item, (*path, key))


def _mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of the containers, with `change` applied to what they hold."""
    if isinstance(value, dict):
        copy = value.copy()
        for key, item in value.items():  # a Counter's `update` would count
            copy[key] = _mapped(item, change, (*path, key))
        # A module's `load_state_dict` reads its layers' versions from here.
        if hasattr(value, "_metadata"):
            copy._metadata = value._metadata  # type: ignore[attr-defined]
        return copy
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change, (*path, index)) for index, item in enumerate(value))
    return change(path, value)
