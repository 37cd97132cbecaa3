"""A checkpoint as lazy mappings of whole tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from unified_ckpt.conventions import sections
from unified_ckpt.exporters.optimizer_file import refuse_cut_state, state_by_name
from unified_ckpt.fragment import Key
from unified_ckpt.source import Source

T = TypeVar("T")


class _Lazy(Mapping[str, T]):
    def __init__(self, names: Iterable[str], fetch: Callable[[str], T], aliases: Mapping[str, str]) -> None:
        self._names, self._fetch, self._aliases = dict.fromkeys(names), fetch, aliases

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise KeyError(name)
        return self._fetch(self._aliases.get(name, name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._aliases.get(name, name) in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<lazy mapping of {len(self)} entries>"


class Checkpoint:
    """What `unified_ckpt.open` returns. A tensor is read each time that it is looked up.

    Attributes:
        path: The checkpoint's folder or URL.
        format: "unified", or the name of the other program's format.
        step: The number of steps trained, or None if the checkpoint does not say.
        world_size: The number of ranks that saved it.
        aliases: For each tied weight, the name that it is stored under.
        lossy: The options that made the save lose precision. Empty for an exact checkpoint.
        parts: The further models that were saved with this one, each as a `Checkpoint`.

    Example:
        >>> checkpoint = unified_ckpt.open("run/global_step500")
        >>> checkpoint.optimizer_state["lm_head.weight"]["exp_avg"].norm()
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.path = source.path
        self.format = source.format
        self.step = source.catalog.step
        self.world_size = sections.ranks_of_job(source)
        self.aliases: Mapping[str, str] = source.catalog.aliases
        self.lossy: Mapping[str, Any] = source.catalog.lossy.options()
        self.parts: Mapping[str, Checkpoint] = {name: Checkpoint(part) for name, part in source.parts.items()}

    def __repr__(self) -> str:
        parts = f", parts {list(self.parts)}" if self.parts else ""
        return (
            f"<Checkpoint {self._source.label!r}: {self.format}, step {self.step}, {len(self.weights)} weights{parts}>"
        )

    @cached_property
    def weights(self) -> Mapping[str, torch.Tensor]:
        """Parameters (the masters, where those exist) and buffers, under each of their names."""
        stored = self._source.catalog.weights()
        names = [*stored, *(alias for alias, name in self.aliases.items() if name in stored)]
        return _Lazy(names, lambda name: self._source.read(Key(name)), self.aliases)

    @cached_property
    def optimizer_state(self) -> Mapping[str, Mapping[str, Any]]:
        """Each parameter's optimizer state. Empty if none was saved."""
        optimizer = self._source.optimizer
        if optimizer is None:
            return {}
        refuse_cut_state(optimizer)
        state = state_by_name(self._source.catalog, optimizer)

        def value(item: Any) -> Any:
            return tree_map_only(Key, self._source.read, copy.deepcopy(item), lambda leaf: isinstance(leaf, Key))

        return _Lazy(state, lambda name: _Lazy(state[name], lambda slot: value(state[name][slot]), {}), self.aliases)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's settings, with its parameters' names under "params"."""
        return self._source.optimizer.groups if self._source.optimizer else []

    @property
    def client_state(self) -> Any:
        return self._source.states().get("client_state", {})

    def verify(self) -> None:
        """Check every stored byte, of all parts too. Raises `CorruptCheckpointError`."""
        self._source.verify()
