"""What runs where a stream is read, in a loader's worker or in the rank itself: taking its state, and seeking."""

from __future__ import annotations

import copy
import functools
import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, get_worker_info

# The state is taken after every batch, so a large one would slow training down.
_MAX_STATE_BYTES = 1 << 20


@dataclass
class Mark:
    """Travels with a batch from the worker that made it."""

    worker: int
    digest: int
    # The dataset's state and the worker's generators after the batch, pickled. Otherwise why there are none.
    state: bytes | None
    obstacle: str | None = None


class MarkingCollator:
    """Gives `(batch, mark)`. With `keeps_rows`, the pickled rows take the batch's place."""

    def __init__(self, collate: Callable[[list[Any]], Any], dataset: Any, keeps_rows: bool = False) -> None:
        self.collate, self.dataset, self.keeps_rows = collate, dataset, keeps_rows
        self._obstacle: str | None = None

    def __call__(self, rows: list[Any]) -> tuple[Any, Mark]:
        kept = pickle.dumps(rows) if self.keeps_rows else None  # before a collator can change them
        batch, digest = self.collate(rows), xxhash.xxh3_64()
        _add_to_digest(digest, batch)
        state = None if self._obstacle else self._state()
        return kept or batch, Mark(_worker_number(), digest.intdigest(), state, self._obstacle)

    def _state(self) -> bytes | None:
        try:
            state = pickle.dumps((self.dataset.state_dict(), generator_states()))
        except Exception as error:  # stock Trainer never calls it, so it must not end the run
            self._obstacle = f"its state cannot be taken ({type(error).__name__}: {error})"
            return None
        if len(state) > _MAX_STATE_BYTES:
            self._obstacle = "its state is larger than 1 MiB"
            return None
        return state


class Seeking(IterableDataset):
    """A stream that each worker reads from its entry in `states`. A worker with no entry has finished.

    With `multiple`, the stream's end is filled up to a multiple of so many rows from the epoch's first ones.
    Accelerate would take those that it saw first.
    """

    def __init__(self, dataset: Any, states: Mapping[int, Any], multiple: int = 1) -> None:
        self.dataset, self.states, self.multiple = dataset, states, multiple

    def __iter__(self) -> Iterator[Any]:
        if _worker_number() not in self.states:
            return
        state, generators = self.states[_worker_number()]
        first_rows = head_reader(self.dataset, lambda: list(islice(self.dataset, self.multiple)), self.multiple > 1)
        self.dataset.load_state_dict(state)
        set_generator_states(generators)
        count = 0
        for count, row in enumerate(self.dataset, 1):
            if count == 1 and is_hub_stream(self.dataset):
                # It would go to that state again each time that this epoch is read.
                self.dataset.load_state_dict({})
            yield row
        if missing := -count % self.multiple:
            yield from islice(cycle(first_rows()), missing)


def head_reader(dataset: Any, read: Callable[[], Any], may_be_needed: bool) -> Callable[[], Any]:
    """For the epoch's first rows, which are needed only if its end is reached, and is uneven. Call before seeking.

    Only the streams of `datasets` are known to start over when they are read again. Others are read now.
    """
    generators = generator_states()

    @functools.cache
    def head() -> Any:
        now = generator_states()
        set_generator_states(generators)
        try:
            return read()
        finally:
            set_generator_states(now)

    if may_be_needed and not is_hub_stream(dataset):
        head()
    return head


def start_state(dataset: Any) -> Any:
    """What `load_state_dict` takes to undo a seek. Call before seeking."""
    return {} if is_hub_stream(dataset) else copy.deepcopy(dataset.state_dict())


def seek_undoer(dataset: Any, saved: Any, rewind: Callable[[], None]) -> Callable[[], None] | None:
    """What to call between two passes, if a loaded state may hold for the later one too.

    It does in a wrapper around a stream of `datasets`. This reads two rows, and leaves the stream where that takes it.
    """
    state, generators = saved

    def first_row() -> int:
        now, digest = generator_states(), xxhash.xxh3_64()
        set_generator_states(generators)
        _add_to_digest(digest, list(islice(dataset, 1)))
        set_generator_states(now)
        return digest.intdigest()

    dataset.load_state_dict(copy.deepcopy(state))
    sought = first_row()
    if first_row() != sought:
        return None

    # A look at such a stream does not move it. Some forget the state at their end, and count their epochs there.
    def undo() -> None:
        if first_row() == sought:
            rewind()

    return undo


def is_hub_stream(dataset: Any) -> bool:
    return "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].IterableDataset)


def hidden_state(dataset: Any, collate: Any) -> str | None:
    """What is known to decide the batches and to be missing from the dataset's state."""
    if is_hub_stream(dataset) and _has_shuffle_buffer(dataset._ex_iterable):
        return "its state leaves out the rows in its shuffle buffer"
    collate = getattr(collate, "data_collator", collate)  # Trainer's wrapper that removes columns
    if not inspect.isroutine(collate) and getattr(collate, "seed", None) is not None:
        return "the collator has a random generator of its own"
    return None


def _has_shuffle_buffer(stage: Any) -> bool:
    if type(stage).__name__ == "BufferShuffledExamplesIterable" and stage.buffer_size > 1:
        return True
    inputs = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return any(map(_has_shuffle_buffer, inputs))


def generator_states() -> tuple[Any, ...]:
    """Of the global generators, which transforms and collators draw from. Arrays are quicker to store than tuples."""
    version, words, spare = random.getstate()
    return (version, np.array(words, np.uint32), spare), np.random.get_state(), torch.get_rng_state().numpy()


def set_generator_states(states: tuple[Any, ...]) -> None:
    (version, words, spare), of_numpy, of_torch = states
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(of_numpy)
    torch.set_rng_state(torch.from_numpy(of_torch))


def _worker_number() -> int:
    worker = get_worker_info()
    return 0 if worker is None else worker.id


def _add_to_digest(digest: xxhash.xxh3_64, value: Any) -> None:
    """Numbers, text and dense host tensors count. Other objects may differ between processes."""
    if isinstance(value, torch.Tensor):
        if value.device.type == "cpu" and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
            # A lone element counts as contiguous with any stride, which `view` refuses.
            packed = value.detach().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(packed.view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(value.tobytes())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _add_to_digest(digest, item)
    elif isinstance(value, str | bytes | int | float):
        digest.update(ascii(value).encode())
