"""The selftest from start to end. Every wait here has a limit, so it never hangs."""

from __future__ import annotations

import secrets
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, TypeVar

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import CheckpointError, OptionError, RankError, StorageError, some
from unified_ckpt.selftest.folder import ScratchFolder
from unified_ckpt.selftest.job import Expected, Job
from unified_ckpt.selftest.launch import Launch
from unified_ckpt.selftest.report import Check, Report, merge
from unified_ckpt.selftest.worker import Worker
from unified_ckpt.storage import open_store

T = TypeVar("T")
# How much longer one wait lasts than the wait inside it, whose error says more.
_MARGIN_SECONDS = 5.0
_LEAST_CHECKPOINT_BYTES = 100_000
_ALL_ANSWER = "all ranks answer"


def selftest(folder: str, *, checkpoint_bytes: int, timeout: float, node_local: bool, as_json: bool) -> bool:
    """Run the checks, print the report on rank 0, and return whether all held. All ranks call."""
    if checkpoint_bytes < _LEAST_CHECKPOINT_BYTES:
        raise OptionError(f"Bad value for --size: expected at least 100KB, got {checkpoint_bytes:,} bytes.")
    supervisor = _Supervisor(Launch.from_environment(), folder, checkpoint_bytes, timeout, node_local)
    report, is_first = supervisor.report, supervisor.launch.rank == 0
    try:
        supervisor.run()
    finally:
        if is_first:
            print(report.as_json() if as_json else report.as_table(), flush=True)
        elif not supervisor.in_touch:
            # Rank 0 may be the one that is lost.
            print(f"Rank {supervisor.launch.rank}: {report.verdict()}", file=sys.stderr, flush=True)
        supervisor.wait_for_the_report()
    return report.passed


class _Supervisor:
    def __init__(self, launch: Launch, folder: str, checkpoint_bytes: int, timeout: float, node_local: bool) -> None:
        self.launch = launch
        self.report = Report(open_store(folder).location, launch.size)
        # False from the first message that some rank missed.
        self.in_touch = True
        self._checkpoint_bytes, self._timeout, self._node_local = checkpoint_bytes, timeout, node_local
        self._comm = RankGroup(alone=True)
        self._scratch: ScratchFolder | None = None
        # One rank for each disk that the folder is on.
        self._disk_leaders = list(range(launch.size))

    def run(self) -> None:
        try:
            name = self._meet()
            self.report.complete = self._check_folder(name) and self._run_jobs(name)
        except RankError as error:
            self._lose_touch(_ALL_ANSWER, str(error))
        except (KeyboardInterrupt, SystemExit):
            self._lose_touch("run to the end", "Stopped by a signal. If a rank has died, torchrun names it below.")
        finally:
            self._clean_up()

    def wait_for_the_report(self) -> None:
        """torchrun ends all ranks as soon as one exits with an error, so none may exit before rank 0 has printed."""
        if self.in_touch:
            with suppress(RankError):
                self._all_gather("the report", None)
        elif self.launch.rank != 0:
            time.sleep(_MARGIN_SECONDS)

    def _meet(self) -> str:
        """Join the other supervisors, and agree on a name for this run."""
        launch = self.launch
        if launch.size > 1:
            store = self._with_store(lambda: launch.connect("selftest", self._timeout, host=launch.hosts_store))
            self._comm = RankGroup.on_store(store, launch.rank, launch.size, self._timeout + _MARGIN_SECONDS)
        name = self._all_gather("the start", f"unified-ckpt-selftest-{secrets.token_hex(8)}")[0]
        self.report.checks.append(Check(_ALL_ANSWER))
        return name

    def _check_folder(self, name: str) -> bool:
        scratch = self._scratch = ScratchFolder(self.report.folder, name)
        # All ranks look before any writes, or one would take another's new folders for the user's.
        for use in (scratch.note_missing_parents, lambda: scratch.write_probe(self.launch.rank)):
            if not self._record([self._storage_check("folder is writable", use)]):
                return False
        if self._node_local:
            disks = self._all_gather("the search for disks", scratch.store.identity())
            self._disk_leaders = sorted({disks.index(disk) for disk in disks})
            return True
        if not self._record([self._storage_check("all ranks see the folder", self._read_probes)]):
            return False
        self._disk_leaders = [0]
        return True

    def _read_probes(self) -> None:
        assert self._scratch is not None
        others = list(range(1, self.launch.size)) if self.launch.rank == 0 else [0]
        if unseen := self._scratch.unseen_probes(others, self._timeout):
            raise StorageError(
                f"Cannot see the file that rank {some(unseen)} wrote in {self.report.folder}. "
                "Give a folder that all nodes share. If each node is meant to use its own disk, pass --node-local."
            )

    def _run_jobs(self, name: str) -> bool:
        assert self._scratch is not None
        everyone = list(range(self.launch.size))
        folder = self._scratch.store.location
        job = Job(self.launch, everyone, f"{name}/first", folder, self._checkpoint_bytes, self._timeout)
        finished, expected = self._run_job(job, "start training at ZeRO-2")
        if not finished:
            return False
        fewer = self._fewer_ranks()
        job = replace(job, ranks=fewer, prefix=f"{name}/second", resumes=expected)
        return self._run_job(job, f"restart on {len(fewer)} of {len(everyone)} rank(s)")[0]

    def _fewer_ranks(self) -> list[int]:
        """All but one, so that no shard keeps its bounds. A disk's only rank must stay, to read its files."""
        ranks = list(range(self.launch.size))
        spare = [rank for rank in ranks if rank not in self._disk_leaders]
        return [rank for rank in ranks if rank not in spare[-1:]]

    def _run_job(self, job: Job, first_check: str) -> tuple[bool, Expected | None]:
        """Whether all ranks reached the job's end, and what it left for the next."""
        worker = Worker(job, first_check) if self.launch.rank in job.ranks else None
        try:
            finished = self._watch(worker)
        finally:
            if worker:
                worker.stop()
                self.report.setup |= worker.setup
                # These stand in the report if the other ranks' cannot be had.
                self.report.checks += worker.checks
        self._record(worker.checks if worker else [])
        return finished, worker.left_behind if worker else None

    def _watch(self, worker: Worker | None) -> bool:
        # The saves use the same store, so a large job asks less often.
        interval = min(max(0.5, self.launch.size / 50), self._timeout / 4)
        while True:
            if worker:
                worker.follow(interval)
            states = set(self._all_gather("the checks", worker.state if worker else "done"))
            if "failed" in states:
                return False
            if "running" not in states:
                return True

    def _clean_up(self) -> None:
        scratch, name = self._scratch, "remove what was written"
        if scratch is None:
            return
        # Out of touch, a rank cannot know when the others' workers have stopped. Whoever is last removes the rest.
        removes = self.launch.rank in self._disk_leaders or not self.in_touch
        check = self._storage_check(name, scratch.remove) if removes else Check(name)
        if check.problems:
            check.problems.append(f"Delete {scratch.store.location} by hand, if it is there.")
        try:
            self._record([check])
        except RankError as error:
            self._lose_touch(_ALL_ANSWER, str(error))

    def _record(self, checks: list[Check]) -> bool:
        """Put all ranks' results of these checks into the report, and return whether they passed."""

        def combine(by_rank: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
            return [asdict(row) for row in merge([[Check(**fields) for fields in rows] for rows in by_rank])]

        if self.in_touch:
            merged = self._reduce("the results", [asdict(check) for check in checks], combine)
            checks = [Check(**fields) for fields in merged]
        self._put(checks)
        return not any(check.problems for check in checks)

    def _put(self, checks: list[Check]) -> None:
        """A check replaces the row of its name."""
        self.report.checks = list({check.name: check for check in (*self.report.checks, *checks)}.values())

    def _lose_touch(self, check: str, problem: str) -> None:
        self.in_touch = False
        self._put([Check(check, [problem])])

    def _storage_check(self, name: str, use: Callable[[], None]) -> Check:
        stuck = StorageError(f"{self.report.folder} did not answer within {self._timeout:g} s.")
        try:
            _within(self._timeout, use, stuck)
        except CheckpointError as error:
            return Check(name, [str(error)])
        return Check(name)

    def _all_gather(self, doing: str, value: Any) -> list[Any]:
        return self._reduce(doing, value, list)

    def _reduce(self, doing: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        def exchange() -> Any:
            with self._comm.operation(doing):
                return self._comm.reduce(value, combine)

        return self._with_store(exchange)

    def _with_store(self, call: Callable[[], T]) -> T:
        # A store whose machine has frozen keeps its connections open, and its clients have no time limit.
        stuck = RankError(f"The node of rank 0 does not answer at {self.launch.address}:{self.launch.port}.")
        return _within(self._timeout + 3 * _MARGIN_SECONDS, call, stuck)


def _within(seconds: float, call: Callable[[], T], otherwise: Exception) -> T:
    """The call's result, if it comes in time. A call that is stuck in the system is left behind on its thread."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], seconds).done:
        raise otherwise
    return result.result()
