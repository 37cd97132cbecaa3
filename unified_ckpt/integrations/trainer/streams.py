"""Keeps the position of a stream that has `state_dict()`, so that a resume need not read all that came before it.

A loader takes its batches from its workers in turn. We call one such batch a read, and one turn over all workers a
round. Each read arrives with its worker's state, so what was fetched ahead does not count. A checkpoint holds the
states from a few rounds before its step, and a digest of each read since. A resume seeks to those states and makes
those reads again. Only if they are the same does it go on from there. Otherwise it reads from the epoch's start.
"""

from __future__ import annotations

import copy
import inspect
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard, skip_first_batches
from accelerate.utils import concatenate, find_batch_size, slice_tensors
from torch.utils.data import DataLoader, IterableDataset

from unified_ckpt.errors import UnsupportedError, log
from unified_ckpt.format import small_state
from unified_ckpt.integrations.trainer import stream_workers
from unified_ckpt.integrations.trainer.position import ceil_div
from unified_ckpt.integrations.trainer.stream_workers import Mark, MarkingCollator, Seeking

# How many whole rounds a resume makes again, to check the states.
_CHECKED_ROUNDS = 2


@dataclass
class StreamPosition:
    """Where one rank stands in its stream. Checkpoints store the fields under these names."""

    # The rows of one read, the loader's workers, and the ranks that split the stream: 1 if one rank reads it all.
    read_size: int
    workers: int
    ranks: int
    # The reads that have been trained on in this epoch, and the rows of the next one that have too.
    reads: int = 0
    rows: int = 0
    # The digests of the last reads, and each worker's state before them.
    digests: list[int] = field(default_factory=list)
    states: dict[int, Any] = field(default_factory=dict)
    # Why there are no states, unless it is just too early in the epoch.
    obstacle: str | None = None


class _Read(NamedTuple):
    number: int
    mark: Mark
    # The worker's state before this read, pickled. None before its first.
    before: bytes | None


def stateful_dataset(loader: Any) -> Any:
    """The stream that a prepared loader reads, if it can tell its state."""
    dataset = getattr(loader, "dataset", None)
    dataset = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
    has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    return dataset if has_state and isinstance(dataset, IterableDataset) else None


def loader_obstacle(loader: Any) -> str | None:
    """Why the position of this loader's `stateful_dataset` cannot be kept."""
    base = getattr(loader, "base_dataloader", None)
    if type(loader) not in (DataLoaderDispatcher, DataLoaderShard) or type(base) is not DataLoader:
        return "the loader is not one that Trainer builds"
    if base.batch_size is None:
        return "the loader makes no batches"
    if not getattr(base, "in_order", True):
        return "dataloader_in_order is off"
    return stream_workers.hidden_state(stateful_dataset(loader), base.collate_fn)


class TrackedStream:
    """Stands between Accelerate's loader and torch's inside it, for each epoch that Trainer trains on.

    `ranks` is the number of processes that train on different samples.
    """

    def __init__(self, loader: Any, ranks: int) -> None:
        self._loader, self._plain, self._dataset = loader, loader.base_dataloader, stateful_dataset(loader)
        dispatches = isinstance(loader, DataLoaderDispatcher)
        joins = dispatches and not (loader.split_batches or getattr(loader, "submesh_tp", None))
        # The ranks that split the stream, and those that rank 0 hands it out to.
        self.ranks = 1 if dispatches else ranks
        self._receivers: int = loader.state.num_processes if dispatches else 1
        self._batches_per_micro_batch = self._receivers if joins else 1
        self._is_read_here = not dispatches or loader.state.process_index == 0
        # Kept for all epochs, since its workers may be persistent.
        self.torch_loader = self._copy(collate_fn=MarkingCollator(self._plain.collate_fn, self._dataset))
        self._begin(self._position_after(0))
        # Set while the stream may begin its next pass where the resume has sought to.
        self._undo_seek: Callable[[], None] | None = None

    def from_start(self) -> None:
        """Track the next pass over the loader."""
        if self._undo_seek:
            self._undo_seek()
            self._undo_seek = None

        def batches() -> Iterator[Any]:
            self._begin(self._position_after(0))
            return self._batches(self._reads(iter(self.torch_loader)), regroups=False)

        self._loader.base_dataloader = _OnePass(self._loader, self._plain, batches)

    def usable(self, record: dict[str, Any] | None) -> StreamPosition | None:
        """A checkpoint's position, if it means the same rows to this loader."""
        if record is None:
            return None
        saved, now = StreamPosition(**record), self._position_after(0)
        same_split = (saved.workers, saved.ranks) == (now.workers, now.ranks)
        return saved if same_split and (saved.read_size == now.read_size or now.ranks == 1) else None

    def resumed(self, saved: StreamPosition | None, samples: int) -> Any:
        """A loader for the rest of the epoch: from `saved`, or else by reading through `samples` of all ranks."""
        position = saved or self._position_after(samples // self.ranks)
        # Accelerate cannot begin with an empty loader, so it always gets one micro batch to skip.
        loader = skip_first_batches(self._loader, 1)
        loader.base_dataloader = _OnePass(loader, self._plain, lambda: self._resumed_batches(position))
        return loader

    def record(self, micro_batches: int) -> dict[str, Any] | None:
        """The position after so many micro batches of the current pass, as plain data."""
        batches = min(micro_batches * self._batches_per_micro_batch, self._handed)
        if not self._is_read_here or batches not in self._ends:
            return None
        reads, rows = self._ends[batches]
        position = StreamPosition(self._start.read_size, self._plain.num_workers, self.ranks, reads, rows)
        trained = [read for read in self._history if read.number < reads]
        starts = [n for n in range(len(trained)) if n == 0 or trained[n].mark.worker <= trained[n - 1].mark.worker]
        # The last round may be unfinished, and the oldest may have lost its first reads unless the pass began there.
        if trained and trained[0].number != self._first_number:
            del starts[0]
        if len(starts) > _CHECKED_ROUNDS:
            first, second = starts[-_CHECKED_ROUNDS - 1 :][:2]
            position.digests = [read.mark.digest for read in trained[first:]]
            position.obstacle = next((read.mark.obstacle for read in trained if read.mark.obstacle), None)
            _add_states(position, trained[first:second])
        return vars(position)

    def _position_after(self, rows: int) -> StreamPosition:
        size = self._plain.batch_size
        return StreamPosition(size, self._plain.num_workers, self.ranks, *divmod(rows, size))

    def _begin(self, start: StreamPosition) -> None:
        self._start = start
        # By the count of batches handed to Accelerate: the reads and the further rows that they hold.
        self._handed, self._ends = 0, {0: (start.reads, start.rows)}
        # Accelerate fetches a micro batch ahead, and we may fetch one more batch.
        self._ahead = 2 * self._batches_per_micro_batch + 2
        reads_ahead = self._ahead * (ceil_div(self._plain.batch_size, start.read_size) + 1)
        self._history: deque[_Read] = deque(maxlen=reads_ahead + (_CHECKED_ROUNDS + 3) * max(start.workers, 1))
        self._first_number = 0

    def _copy(self, **changes: Any) -> DataLoader:
        names = inspect.signature(DataLoader).parameters.keys() - {"shuffle", "sampler", "batch_sampler"}
        return DataLoader(**{name: getattr(self._plain, name) for name in names} | changes)

    def _reads(self, marked: Iterator[Any], seek: StreamPosition | None = None) -> Iterator[tuple[_Read, Any]]:
        self._history.clear()
        self._first_number = seek.reads - len(seek.digests) if seek else 0
        # Only what this job has pickled is ever unpickled. A checkpoint's states are plain data, and are pickled here.
        states: dict[int, bytes | None] = {n: pickle.dumps(state) for n, state in seek.states.items()} if seek else {}
        for number, (contents, mark) in enumerate(marked, self._first_number):
            self._history.append(_Read(number, mark, states.get(mark.worker)))
            states[mark.worker] = mark.state
            yield self._history[-1], contents

    def _batches(self, reads: Iterator[tuple[_Read, Any]], regroups: bool) -> Iterator[Any]:
        """From the start of the pass on. If it `regroups`, reads hold rows, to be collated in today's batch size."""
        start, size = self._start, self._plain.batch_size
        rows: list[Any] = []
        for read, contents in reads:
            if read.number < start.reads:
                continue
            if not regroups:
                yield self._noted(contents, read.number + 1, 0)
                continue
            of_read = pickle.loads(contents)
            rows += of_read[start.rows if read.number == start.reads else 0 :]
            while len(rows) >= size:
                batch, rows = self._plain.collate_fn(rows[:size]), rows[size:]
                end = (read.number, len(of_read) - len(rows)) if rows else (read.number + 1, 0)
                yield self._noted(batch, *end)
        if rows and not self._plain.drop_last:
            yield self._noted(self._plain.collate_fn(rows), read.number + 1, 0)

    def _noted(self, batch: Any, reads: int, rows: int) -> Any:
        self._handed += 1
        self._ends[self._handed] = reads, rows
        self._ends.pop(self._handed - self._ahead - 1, None)
        return batch

    def _resumed_batches(self, position: StreamPosition) -> Iterator[Any]:
        """First the micro batch that Accelerate skips, and then those to train on."""
        self._begin(position)
        # The workers' turns decide the order, so they go on with reads of the saved size.
        regroups = position.read_size != self._plain.batch_size or position.rows > 0
        collator = MarkingCollator(self._plain.collate_fn, self._dataset, keeps_rows=regroups)
        settings = {"batch_size": position.read_size, "collate_fn": collator, "persistent_workers": False}
        pads = self._receivers > 1 and not self._loader._drop_last
        rewind = self._rewinder(position)
        first_rows = stream_workers.head_reader(self._dataset, self._first_rows, pads and bool(position.states))
        sought = self._seek(position, settings, rewind) if position.states else None
        reads = sought or self._replay(position, settings)

        first = list(islice(reads, self._batches_per_micro_batch))
        for _, contents in islice(cycle(first), self._batches_per_micro_batch):
            yield self._plain.collate_fn(pickle.loads(contents)) if regroups else contents
        batches = self._batches(chain(first, reads), regroups)
        yield from self._padded(batches, first_rows) if sought and pads else batches

    def _rewinder(self, position: StreamPosition) -> Callable[[], None]:
        """What takes the stream back to the epoch's start. Call before anything is read."""
        # Workers seek in copies of the dataset.
        if position.states and not position.workers:
            try:
                start = stream_workers.start_state(self._dataset)
                return lambda: self._dataset.load_state_dict(copy.deepcopy(start))
            except Exception as error:  # stock Trainer never asks, so it must not end the run
                position.states = {}
                position.obstacle = f"it has no state before its first row ({type(error).__name__})"
        return lambda: None

    def _seek(
        self, position: StreamPosition, settings: dict[str, Any], rewind: Callable[[], None]
    ) -> Iterator[tuple[_Read, Any]] | None:
        """The reads from the saved states on, if the first of them are those that were saved."""
        dataset = self._plain.dataset
        if isinstance(dataset, IterableDatasetShard):
            multiple = dataset.batch_size * (1 if dataset.split_batches else dataset.num_processes)
            dataset = copy.copy(dataset)
            dataset.dataset = Seeking(self._dataset, position.states, 1 if dataset.drop_last else multiple)
        else:
            dataset = Seeking(dataset, position.states)
        generators = stream_workers.generator_states()
        try:
            if not position.workers and not stream_workers.is_hub_stream(self._dataset):
                self._undo_seek = stream_workers.seek_undoer(self._dataset, position.states[0], rewind)
                rewind()
            reads = self._reads(iter(self._copy(dataset=dataset, **settings)), seek=position)
            checked = list(islice(reads, len(position.digests)))
            if [read.mark.digest for read, _ in checked] == position.digests:
                return chain(checked, reads)
            position.obstacle = "its saved state does not lead to the batches that followed it"
        except Exception as error:  # if the stream itself is at fault, the replay raises it again
            position.obstacle = f"its saved state does not load ({type(error).__name__})"
        stream_workers.set_generator_states(generators)
        self._undo_seek = None
        rewind()
        return None

    def _replay(self, position: StreamPosition, settings: dict[str, Any]) -> Iterator[tuple[_Read, Any]]:
        # Each rank speaks for the stream that it reads.
        if position.obstacle:
            log.warning("%s", replay_notice(position.obstacle))
        digests = dict(enumerate(position.digests, position.reads - len(position.digests)))
        differs = False
        for read, contents in self._reads(iter(self._copy(**settings))):
            if not differs and digests.get(read.number, read.mark.digest) != read.mark.digest:
                differs = True
                log.warning(
                    "The stream does not give the batches that it gave before the checkpoint. If its data has changed, "
                    "the rest of this epoch may repeat and skip samples. If it draws random numbers, they differ."
                )
            yield read, contents

    def _first_rows(self) -> Any:
        """One row for each rank from the epoch's start, collated."""
        batches = islice(self._copy(persistent_workers=False), ceil_div(self._receivers, self._plain.batch_size))
        return concatenate(list(batches))

    def _padded(self, batches: Iterator[Any], first_rows: Callable[[], Any]) -> Iterator[Any]:
        """Accelerate evens out the last micro batch with the first rows that it saw, which must be the epoch's."""
        last, rows = None, 0
        for number, batch in enumerate(batches):
            if last is not None:
                yield last
            last, rows = batch, find_batch_size(batch) + (rows if number % self._batches_per_micro_batch else 0)
        if missing := -rows % self._receivers:
            last = concatenate([last, slice_tensors(first_rows(), slice(missing))])
        if last is not None:
            yield last


def replay_notice(obstacle: str) -> str:
    return f"The stream is read again from the start of the epoch, since {obstacle}."


def _add_states(position: StreamPosition, first_round: list[_Read]) -> None:
    if position.obstacle or not all(read.before for read in first_round):
        return
    states = {read.mark.worker: pickle.loads(read.before) for read in first_round if read.before}
    try:
        small_state.encode([state for state, _ in states.values()], "the states")
    except UnsupportedError:
        position.obstacle = "its state is not plain data"
    else:
        position.states = states


class _OnePass:
    """Stands in for torch's loader until it is iterated. A callback that looks at the data later gets the real one."""

    def __init__(self, owner: Any, plain: DataLoader, batches: Callable[[], Iterator[Any]]) -> None:
        self._owner, self._plain, self._batches = owner, plain, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __len__(self) -> int:
        return len(self._plain)

    def __iter__(self) -> Iterator[Any]:
        self._owner.base_dataloader = self._plain
        return self._batches()
