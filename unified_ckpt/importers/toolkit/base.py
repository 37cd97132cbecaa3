"""What all importers share: a `Source` made of `Lazy` tensors and sections of small state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.errors import CorruptCheckpointError, MismatchError, UnsupportedError, listing, some
from unified_ckpt.format.safetensors import CHUNK_BYTES
from unified_ckpt.fragment import Catalog, Fragment, Key, Role, TensorInfo
from unified_ckpt.geometry import Box, Shape, slabs
from unified_ckpt.importers.toolkit.crc import RunningCrc
from unified_ckpt.importers.toolkit.files import File, Member, Storage, read_safetensors, read_torch, understood
from unified_ckpt.importers.toolkit.lazy import Lazy, leaves
from unified_ckpt.importers.toolkit.pickles import plain
from unified_ckpt.source import Adapter, Progress, Request, Source, advise
from unified_ckpt.storage import Store

T = TypeVar("T")
R = TypeVar("R")


class Imported(Source):
    """An importer makes one, reads files with `load`, and fills it with `add`, `sections` and the catalog's fields."""

    def __init__(
        self, store: Store, format: str, comm: RankGroup | None = None, facts: Mapping[str, Any] | None = None
    ) -> None:
        self.store, self.path, self.format = store, store.location, format
        self.catalog = Catalog()
        # Where each tensor of the catalog lies in the files.
        self.tensors: dict[Key, Lazy] = {}
        # The sections of `Source.states`. Their values may hold `Lazy` tensors and `Inert` objects.
        self.sections: dict[str, Any] = {}
        # Those of one rank, which go over the shared ones.
        self.rank_sections: Callable[[int], dict[str, Any]] = lambda rank: {}
        # Each rank's copy of the buffers that differ among ranks.
        self.copies: dict[Key, list[Lazy]] = {}
        # Tensors with the padding that the program gave them, where `tensors` has them without.
        self.padded: dict[Key, Lazy] = {}
        self.varies: set[Key] = set()
        # The DeepSpeed config of the job that saved, if the files hold it.
        self.config: dict[str, Any] = {}
        # One parameter of each saved group, which tells what the scheduler's lists refer to.
        self.group_examples: list[str | None] = []
        self.facts = facts or {}
        self.notes: list[str] = []
        # For files that need the model to be understood: called with the job that loads, or with None.
        self.settle: Callable[[Adapter | None], None] = lambda job: None
        self.comm = comm or RankGroup(alone=True)
        # Whether `fill` first tests the checksums that cover what it reads.
        self.checks_reads = True
        # All that were loaded, in that order.
        self.files: list[File] = []
        self._checked: set[Member] = set()
        self._warned: set[str] = set()

    def load(self, name: str, store: Store | None = None) -> Any:
        """A `torch.save` or safetensors file, with `Lazy` tensors and `Inert` objects."""
        return self.load_all([name], store)[0]

    def load_all(self, names: Sequence[str], store: Store | None = None) -> list[Any]:
        """Several files at once. All that are missing or damaged are named together."""

        def attempt(name: str) -> Any:
            try:
                file = File(store or self.store, name)
                return file, read_safetensors(file) if name.endswith(".safetensors") else read_torch(file)
            except CorruptCheckpointError as error:
                return error

        results = self.each(attempt, names)
        faults = [result for result in results if isinstance(result, Exception)]
        if faults[1:]:
            raise CorruptCheckpointError(f"{self.path} is not whole:{listing(map(str, faults))}")
        if faults:
            raise faults[0]
        self.files += [file for file, _ in results]
        return [value for _, value in results]

    def add(self, key: Key, tensor: Any, role: Role = "state", training_dtype: torch.dtype | None = None) -> None:
        if not isinstance(tensor, Lazy):
            raise UnsupportedError(f"{key} in {self.path} is not a plain dense tensor, but {tensor!r:.80}.")
        self.tensors[key] = tensor
        training = None if training_dtype == tensor.dtype else training_dtype
        self.catalog.tensors[key] = TensorInfo(tensor.shape, tensor.dtype, role, training)

    def add_like(self, key: Key, tensor: Lazy, like: TensorInfo) -> None:
        self.add(key, tensor, like.role, like.training_dtype)

    def note(self, text: str) -> None:
        """Tell the user, once, what was guessed, changed or left out."""
        if text not in self.notes:
            self.notes.append(text)
            self.comm.warn(f"{self.path}: {text}")

    @staticmethod
    def is_plain(value: Any) -> bool:
        """Whether a loaded value holds no object that would have to run code."""
        unknown: set[str] = set()
        plain(value, unknown)
        return not unknown

    @staticmethod
    def same_small(a: Any, b: Any) -> bool:
        return _comparable(a) == _comparable(b)

    def meet(self, job: Adapter | None, request: Request) -> None:
        with understood(self.path):
            self.settle(job)
        vars(self).pop("optimizer", None)  # a cached copy
        # One look at one tensor should not read the whole flat buffer that its checksum covers.
        self.checks_reads = job is not None
        if job is None:
            return
        self._strip_padding(dict(self.comm.union(list(job.padded_shapes().items()))))
        if request.optimizer and self.lacks_optimizer and any(job.group_names()):
            advice = advise(request.spelling.without_optimizer, "To start the optimizer afresh, {}.")
            raise MismatchError(f"{self.label} cannot resume the optimizer. {self.lacks_optimizer}{advice}")

    def _strip_padding(self, true_shapes: Mapping[str, Shape]) -> None:
        """Other programs save the padding of a vocabulary as if it were part of it."""
        for key, tensor in list(self.tensors.items()):
            shape = true_shapes.get(key.name, tensor.shape)
            if shape < tensor.shape and shape[1:] == tensor.shape[1:]:
                self.add_like(key, tensor.narrow(0, 0, shape[0]), self.catalog.tensors[key])

    def mixed(self, evidence: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.path} mixes files from different saves: {evidence}")

    def require_same(self, what: str, by_file: Mapping[str, Any]) -> None:
        """Refuse files that disagree on something that one save gives to all."""
        values = {name: _comparable(value) for name, value in by_file.items()}
        first = next(iter(values))
        if odd := [name for name, value in values.items() if value != values[first]]:
            raise self.mixed(
                f"{what} is {values[first]:.200} in {first}, "
                f"and {values[odd[0]]:.200} in {odd[0]}"
                + (f" (it also differs in {some(odd[1:])})." if odd[1:] else ".")
            )

    def fill(self, fragments: Sequence[Fragment], rank: int | None = None) -> None:
        if self.checks_reads:
            self.check([fragment.key for fragment in fragments])
        pieces = []
        for fragment in fragments:
            wanted, whole = self.stored(fragment.key, rank).region(fragment.box), Box.whole(fragment.box.size)
            for box in slabs(whole.size, CHUNK_BYTES // wanted.dtype.itemsize):
                pieces.append((wanted.region(box), fragment.data.detach()[box.slices(whole)]))
        self.each(lambda piece: piece[0].read_into(piece[1]), pieces)

    def stored(self, key: Key, rank: int | None) -> Lazy:
        return self.copies[key][rank] if rank is not None and key in self.copies else self.tensors[key]

    def states(self, rank: int | None = None) -> dict[str, Any]:
        unknown: set[str] = set()
        states = plain(self.sections | self.rank_sections(rank or 0), unknown)
        if sections.SCHEDULER in states and self.group_examples:
            states[sections.SCHEDULER].setdefault("groups", self.group_examples)
        if new := unknown - self._warned:
            self._warned |= new
            self.note(
                f"Objects of {some(sorted(new), 20)} would have to run code, so plain stand-ins with their "
                "attributes take their place."
            )
        return states

    def members(self) -> list[Member]:
        """The byte ranges of all files that were loaded."""
        return [member for file in self.files for member in file.members.values()]

    def verify(self, progress: Progress | None = None) -> None:
        self._check([member for member in self.members() if member.crc is not None], progress)
        for part in self.parts.values():
            part.verify(progress)

    def check_while_reading(self) -> None:
        """For one process that reads whole tensors once each, and calls `check` before it uses the result."""
        for member in self.members():
            if member.crc is not None and member not in self._checked:
                member.running = RunningCrc(member.size)

    def check(self, keys: Iterable[Key], progress: Progress | None = None) -> None:
        """Test the checksums that cover these tensors, once. The ranks of a rank group share the work."""
        wanted = self.comm.union([tuple(key) for key in dict.fromkeys(keys)])
        storages = leaves([self.tensors[Key(*key)] for key in wanted])
        members = dict.fromkeys(storage.member for storage in storages if isinstance(storage, Storage))
        self._check([member for member in members if member.crc is not None and member not in self._checked], progress)

    def _check(self, members: list[Member], progress: Progress | None) -> None:
        mine = sorted(members, key=lambda member: -member.size)[self.comm.rank :: self.comm.size]
        self.each(lambda member: member.check(progress), mine)
        self.comm.barrier()
        self._checked.update(members)

    def each(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        if len(items) < 2:
            return [work(item) for item in items]
        with ThreadPoolExecutor(self.store.readers, "unified_ckpt-read") as pool:
            return list(pool.map(work, items))


def _comparable(value: Any) -> str:
    return repr(tree_map_only((torch.Tensor, np.ndarray), lambda array: array.tolist(), plain(value)))
