"""Every rank writes its file, and then one manifest commits them all."""

from __future__ import annotations

import socket
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointError, CorruptCheckpointError, RankError, StorageError
from unified_ckpt.exporters.outputs import Output, Wanted, stored_slabs, windows
from unified_ckpt.format import finiteness
from unified_ckpt.format.manifest import MANIFEST, DerivedFile, Manifest, data_folder, rank_file
from unified_ckpt.format.rank_file import Entries, write_rank_file
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.format.tensor_table import TensorTable
from unified_ckpt.format.views import FolderViews
from unified_ckpt.fragment import Key
from unified_ckpt.planning.save_plan import SavePlan
from unified_ckpt.saving import claims, deletion, divergence, shared_files
from unified_ckpt.saving.gather import Stream, gathered, live_slabs
from unified_ckpt.saving.peer_copies import PeerCopies
from unified_ckpt.saving.shared_files import SharedFiles
from unified_ckpt.source import Adapter
from unified_ckpt.storage import Store, Unpublished


@dataclass
class Destination:
    """Where a save goes, and what its manifest says of its place in the run."""

    folder: Store
    save_id: str
    # One rank for each view of the folder, as `FolderViews` chose them.
    view_leaders: Sequence[int]
    # Whether retention must leave the save alone.
    pinned: bool = False
    # Further keys of the manifest's `job`.
    run: Mapping[str, str] = field(default_factory=dict)
    peer_copies: PeerCopies | None = None


@dataclass
class PlannedModel:
    """One model of a save, as the ranks have agreed on it."""

    adapter: Adapter
    plan: SavePlan
    # The lossy encoding of each tensor that has one.
    encodings: dict[Key, str]
    # On rank 0, the files with fixed names that are made from this model, but for its weight files.
    outputs: list[Output]
    # Those, on any rank. They are listed at the first call, which may be in the background.
    weight_files: Callable[[], list[Output]]
    # Whether those are gathered from the job, or read back from what was written.
    live: bool
    # On rank 0, the files that are in the folder already, and that the manifest lists with the outputs.
    adopted: Mapping[str, DerivedFile]

    def all_outputs(self) -> list[Output]:
        """For rank 0."""
        return [*self.weight_files(), *self.outputs]

    def names(self) -> list[str]:
        """On rank 0, those of all its files with fixed names."""
        return [*self.adopted, *(output.name for output in self.all_outputs())]

    def table(self) -> TensorTable:
        plan = self.plan
        return TensorTable.describing(plan.catalog, plan.layouts, plan.layout_numbers, plan.varies, self.encodings)


# By part name. The main model comes first, under None.
PlannedModels = Mapping[str | None, PlannedModel]
# Runs once the manifest is published, on the ranks that published it, each with whether it leads its disk.
AfterCommit = Callable[[RankGroup, bool], None]
# What rank 0 answers once all ranks have written their files.
Outcome = Literal["committed", "failed", "separate disks", "write your share"]


def commit(
    comm: RankGroup, destination: Destination, models: PlannedModels, entries: Entries, after: AfterCommit
) -> None:
    """Write `entries`, commit them, and run `after`. All ranks call.

    Where all files are on one disk, rank 0 does everything after the writing by itself, within one exchange.
    """
    _Commit(comm, destination, models, after).run(entries)


class _Commit:
    """One rank's part in one commit."""

    def __init__(self, comm: RankGroup, destination: Destination, models: PlannedModels, after: AfterCommit) -> None:
        self._comm, self._destination, self._models, self._after = comm, destination, models, after
        self._folder = destination.folder
        self._data = destination.folder.child(data_folder(destination.save_id))
        self._has_note = comm.rank in destination.view_leaders
        # All ranks' files, once they are written.
        self._files: list[Any] = []
        # On rank 0: the manifest's keys about values that are not finite.
        self._findings: dict[str, str] = {}
        # The files with fixed names. Those that are not published when `_staged` ends are dropped.
        self._staged = ExitStack()
        self._copies: list[Unpublished] = []
        self._derived: dict[str, DerivedFile] = {}
        # On rank 0: whether many ranks are to write the main model's weight files, and those files once begun.
        self._shares = False
        self._shared: SharedFiles | None = None
        # Whether this rank has told rank 0 of its file, and whether a manifest may be in place.
        self._has_reported = self._may_be_published = False
        # Whether a rank on another disk may have begun to commit.
        self._may_be_claimed = False
        # What stopped rank 0 while the others waited for its answer.
        self._error: Exception | None = None

    def run(self, entries: Entries) -> None:
        try:
            # All ranks have stopped before any clears up, or its deletions would be raised in place of the cause.
            with self._comm.failing_together(), self._staged:
                self._write_and_commit(entries)
        except Exception as error:
            # Give the space back, unless a manifest may already point at these files.
            missed_the_end = self._has_reported and not self._comm.is_certain
            if not (self._may_be_published or missed_the_end):
                with suppress(CheckpointError):
                    self._data.remove(rank_file(self._comm.rank))
                    if self._has_note:
                        # A dead rank's disk may hold a `committing` note. With ours gone, nothing would prove it dead.
                        as_proof = self._may_be_claimed and isinstance(error, RankError)
                        deletion.remove_data(self._folder, self._destination.save_id, keep_tombstone=as_proof)
            raise

    def _write_and_commit(self, entries: Entries) -> None:
        comm, data = self._comm, self._data
        if self._has_note:
            claims.announce(data, comm.rank, len(self._destination.view_leaders))
        # Also a barrier: the notes come before any data.
        gathers = comm.reduce(socket.gethostname(), self._choose_writers)
        check = divergence.DivergenceCheck({part: model.plan for part, model in self._models.items()})
        # A gather reads the live tensors, so it need not wait for the disk.
        gather = partial(self._stage_copies, comm, self._live()) if gathers else None
        file = write_rank_file(data, rank_file(comm.rank), entries, check.watch, gather)
        if data.size(name := rank_file(comm.rank)) != file.size:
            raise StorageError(f"{data.path(name)} vanished during the save. Is another job using this folder?")
        outcome, answer = self._leave_to_first_rank((dict(file), check.report()), self._with_rank_files)
        if outcome == "write your share":
            self._files, orders = answer
            self._leave_to_first_rank(self._write_share(orders), self._with_shares)
        elif outcome == "separate disks":
            self._files, self._may_be_claimed = answer, True
            self._publish(comm, _is_disk_leader(comm.rank, data), [comm.rank] if self._has_note else [])

    def _choose_writers(self, machines: list[str]) -> bool:
        """On rank 0. Returns whether it gathers tensors from the job."""
        main = self._models[None]
        self._shares = shared_files.is_worth_sharing(main.weight_files(), len(machines), len(set(machines)), main.live)
        return not self._shares and any(out.wanted for model in self._live().values() for out in model.all_outputs())

    def _live(self) -> PlannedModels:
        return {part: model for part, model in self._models.items() if model.live}

    def _leave_to_first_rank(self, value: Any, act: Callable[[list[Any]], tuple[Outcome, Any]]) -> tuple[Outcome, Any]:
        """An exchange in which rank 0 may commit. If that fails, it is rank 0 that knows what may be deleted."""

        def acting(values: list[Any]) -> tuple[Outcome, Any]:
            try:
                return act(values)
            except Exception as error:
                self._error = error
                return "failed", None

        self._has_reported = True
        outcome, result = self._comm.reduce(value, acting)
        if self._error is not None:
            raise self._error
        if outcome == "failed":
            self._may_be_published = True
            self._comm.barrier()  # raises rank 0's error
        return outcome, result

    def _with_rank_files(self, posts: list[Any]) -> tuple[Outcome, Any]:
        self._files = files = [file for file, _ in posts]
        found = divergence.merged(self._models, [report for _, report in posts])
        divergence.warn_of(found)
        self._findings = finiteness.facts(found)
        if not self._is_one_disk():
            return "separate disks", files
        if not self._shares:
            return self._publish_alone()
        self._shared = SharedFiles(self._folder, self._models[None].weight_files(), self._comm.size, self._staged)
        return "write your share", (files, self._shared.orders())

    def _write_share(self, orders: Any) -> list[Any] | None:
        """None if this rank cannot read the others' files, as on a mount that has yet to show them."""
        rank = self._comm.rank
        if not shared_files.has_share(orders, rank):
            return []
        try:
            source = self._written(RankGroup(alone=True))
            return shared_files.write_share(self._folder, source, self._models[None].weight_files(), orders, rank)
        except CorruptCheckpointError:
            return None

    def _with_shares(self, reports: list[Any]) -> tuple[Outcome, Any]:
        assert self._shared is not None
        if None in reports:
            # Rank 0 writes them instead. If a file is really damaged, it meets that too.
            self._shared.abort()
        else:
            self._derived |= self._shared.finish(reports)
            self._copies += self._shared.files.values()
        return self._publish_alone()

    def _publish_alone(self) -> tuple[Outcome, Any]:
        self._publish(RankGroup(alone=True), True, self._destination.view_leaders)
        return "committed", None

    def _is_one_disk(self) -> bool:
        """Asked by rank 0. A stale listing only costs more exchanges."""
        if self._comm.size == 1:
            return True
        notes = map(claims.writing_note, self._destination.view_leaders)
        with suppress(StorageError):
            return self._data.entries().keys() >= {*notes, *map(rank_file, range(self._comm.size))}
        return False

    def _publish(self, comm: RankGroup, disk_leader: bool, notes: Sequence[int]) -> None:
        """The commit itself. `comm` is rank 0 alone or all ranks, and `notes` are those that this one answers for."""
        folder, data, save_id = self._folder, self._data, self._destination.save_id
        self._stage_copies(comm, self._models)
        if peer_copies := self._destination.peer_copies:
            models = self._models.values() if comm.rank == 0 else ()
            outputs = [output for model in models for output in model.all_outputs()]
            sizes = [file["size"] for file in self._files]
            self._copies += peer_copies.make(comm, data, sizes, outputs, self._staged)
        encoded = self._manifest(self._derived).encode() if comm.rank == 0 else b""
        encoded = comm.reduce(disk_leader, lambda leads: encoded if any(leads[1:]) else b"") or encoded
        # Whatever needs space is written before the first file of the old save is replaced.
        if disk_leader:
            deletion.note_copies(folder, save_id, self._derived)
            with ExitStack() as until_written:
                manifest = folder.stage(MANIFEST, encoded, until_written)
                # Under its temporary name it proves that we did not commit, so it goes only with the data.
                until_written.pop_all()
        _each(data, partial(claims.claim_commit, data), notes)
        comm.barrier()
        for copy in self._copies:
            copy.publish()
        comm.barrier()
        self._may_be_published = True
        if disk_leader:
            manifest.publish()
        comm.barrier()
        with deletion.best_effort():
            if disk_leader:
                deletion.remove_stale_copies(folder, save_id)
            _each(data, data.remove, [claims.committing_note(rank) for rank in notes])
        self._after(comm, disk_leader)

    def _stage_copies(self, comm: RankGroup, models: PlannedModels) -> None:
        """Write, unpublished, those of the models' files with fixed names that are not written yet."""
        written = cache(partial(self._written, comm))
        for part, model in models.items():
            stream: Stream = partial(_read_back, comm, written, part, model.plan)
            if model.live and comm.size == self._comm.size:
                comm.bind(model.adapter.device, model.adapter.process_groups())
                stream = partial(live_slabs, comm, model.plan)
            outputs = model.all_outputs() if comm.rank == 0 else []
            outputs = [output for output in outputs if output.name not in self._derived]
            sinks, files = self._staged.enter_context(gathered(comm, stream, self._folder, outputs))
            self._copies += sinks
            self._derived |= files

    def _written(self, comm: RankGroup) -> UnifiedSource:
        return UnifiedSource(self._folder, self._manifest({}), FolderViews(comm, self._folder))

    def _manifest(self, derived: Mapping[str, DerivedFile]) -> Manifest:
        destination, models = self._destination, self._models
        return Manifest.of(
            models[None].table(),
            {part: model.table() for part, model in models.items() if part is not None},
            {**destination.run, **self._findings},
            id=destination.save_id,
            name=destination.folder.parent()[1],
            pinned=destination.pinned,
            derived={**models[None].adopted, **derived},
            files=self._files,
        )


def _each(store: Store, action: Callable[[Any], None], items: Sequence[Any]) -> None:
    """There is a note for each machine, and each change to one waits for the storage."""
    with ThreadPoolExecutor(store.readers, "unified_ckpt-notes") as pool:
        list(pool.map(action, items) if items[1:] else map(action, items))


def _read_back(
    comm: RankGroup, written: Callable[[], UnifiedSource], part: str | None, plan: SavePlan, wanted: Sequence[Wanted]
) -> Generator[torch.Tensor, None, None]:
    """Whole tensors from the files just written. Other ranks keep step with rank 0, in case it needs their disks."""
    if not wanted:
        return
    source = written() if part is None else written().parts[part]
    if comm.rank == 0:
        yield from stored_slabs(source, wanted)
        return
    for _ in windows(plan.catalog, wanted):
        source.fill([])


def _is_disk_leader(rank: int, data: Store) -> bool:
    """Whether no lower rank sees the same folder."""
    if rank == 0 or data.size(rank_file(0)) is not None:
        return rank == 0
    seen = data.entries()
    return not any(rank_file(lower) in seen for lower in range(rank))
