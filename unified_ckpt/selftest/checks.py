"""The checks that train. They run in a worker, and use the package only as a user's script would."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import unified_ckpt
from unified_ckpt.comm import RankGroup
from unified_ckpt.selftest import device, oracle, training
from unified_ckpt.selftest.job import Expected, Job
from unified_ckpt.selftest.report import Check
from unified_ckpt.selftest.worker import Reporter
from unified_ckpt.storage import open_store

_OPTIMIZER_FILE = "optimizer.pt"
_MOMENT_BYTES_PER_PARAMETER = 8
_WARM_UP_STEPS = 3
_COMPARED_STEPS = 2
# Another layout sums the gradients in another order, so the losses after a resume agree only so far.
_LOSS_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-3}
# The driver loads each kernel at its first use, and keeps it. New NCCL connections take more than this.
_MEMORY_ALLOWANCE = 128 << 20


def run(job: Job, reporter: Reporter) -> Expected | None:
    """The first job returns what the second must find."""
    unified_ckpt.enable()
    training.configure_deepspeed()
    checks = _Checks(job, reporter)
    if job.resumes is None:
        return checks.on_all_ranks()
    checks.after_restart(job.resumes)
    return None


class _Checks:
    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        self._device = device.join(job)
        self._comm = RankGroup(job.timeout)
        # The unbroken run's loss at each step.
        self._losses: list[float] = []
        reporter.send("setup", self._device.describe())

    def on_all_ranks(self) -> Expected:
        engine = training.make_engine(self._job, self._device, stage=2, seed=0)
        self._losses += self._train(engine, _WARM_UP_STEPS)
        blocking = self._save(engine, "blocking save at ZeRO-2", "blocking")
        self._losses += self._train(engine, 1)
        background, next_random = self._save_in_background(engine, "background")
        self._losses += self._train(engine, _COMPARED_STEPS)
        self._gather(engine)

        with self._check("resume the background save at ZeRO-2") as check:
            engine = self._used_engine(stage=2)
            self._resume(check, engine, self._expect("background", background))
            if self._draw() != next_random:
                check.problems.append("The device's random numbers do not go on as in the unbroken run.")
        with self._check("resume the blocking save at ZeRO-3") as check:
            engine = self._used_engine(stage=3)
            self._resume(check, engine, self._expect("blocking", blocking))
        return self._expect("sharded", self._save(engine, "blocking save at ZeRO-3", "sharded"))

    def after_restart(self, expected: Expected) -> None:
        engine = training.make_engine(self._job, self._device, stage=1, seed=2)
        with self._check(f"resume the ZeRO-3 save at ZeRO-1 on {self._job.size} rank(s)") as check:
            self._resume(check, engine, expected)

    def _save(self, engine: Any, name: str, tag: str) -> oracle.State:
        with self._check(name) as check:
            state = oracle.state_of_engine(engine)
            with self._measured(check, engine):
                engine.save_unified(self._job.folder, tag)
        return state

    def _save_in_background(self, engine: Any, tag: str) -> tuple[oracle.State, list[float]]:
        """Also returns the random numbers that come next. A step changes every tensor while the save runs."""
        with self._check("background save at ZeRO-2") as check:
            usual_step = self._timed_step(engine)
            state = oracle.state_of_engine(engine)
            with self._measured(check, engine):
                start = time.perf_counter()
                saved = engine.save_unified(self._job.folder, tag, async_save=True)
                in_the_call = time.perf_counter() - start
                # The step waits for whatever has not been copied yet.
                check.blocked_seconds = in_the_call + max(0, self._timed_step(engine) - usual_step)
                saved.wait()
            return state, self._draw()

    def _gather(self, engine: Any) -> None:
        with self._check("gather the optimizer into one file") as check:
            state = oracle.state_of_engine(engine)
            folder = open_store(self._job.folder)
            with self._measured(check, engine, _MOMENT_BYTES_PER_PARAMETER):
                unified_ckpt.gather_optimizer(folder.path(_OPTIMIZER_FILE), engine, timeout=self._job.timeout)
            if self._job.rank == 0:
                data = folder.read(_OPTIMIZER_FILE, most_bytes=2 * self._job.checkpoint_bytes)
                found = oracle.state_of_optimizer_file(data) if data else {}
                check.problems += oracle.differences(found, oracle.optimizer_part(state))

    def _used_engine(self, stage: int) -> Any:
        """An engine with other weights and moments, of which a load must leave nothing."""
        engine = training.make_engine(self._job, self._device, stage, seed=1)
        self._train(engine, 1)
        return engine

    def _expect(self, tag: str, state: oracle.State) -> Expected:
        step = int(state["global_steps"])
        return Expected(tag, state, self._losses[step : step + _COMPARED_STEPS])

    def _resume(self, check: Check, engine: Any, expected: Expected) -> None:
        # An engine that has not stepped has no moments yet, so the load must allocate them.
        with self._measured(check, engine, may_allocate=engine.global_steps == 0):
            engine.load_unified(self._job.folder, expected.tag)
        check.problems += oracle.differences(oracle.state_of_engine(engine), expected.state)
        losses = self._train(engine, _COMPARED_STEPS)
        tolerance = _LOSS_TOLERANCE[self._device.dtype]
        if not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(losses, expected.losses, strict=True)):
            check.problems.append(f"The next losses are {losses}, but the unbroken run had {expected.losses}.")

    def _train(self, engine: Any, steps: int) -> list[float]:
        self._wait_for_all()
        return [training.step(engine, self._device) for _ in range(steps)]

    def _timed_step(self, engine: Any) -> float:
        """One step of the unbroken run. Returns its seconds."""
        start = time.perf_counter()
        self._losses.append(training.step(engine, self._device))
        return time.perf_counter() - start

    def _draw(self) -> list[float]:
        return torch.rand(4, device=self._device.torch_device).tolist()

    @contextmanager
    def _check(self, name: str) -> Iterator[Check]:
        # A rank that fails is then still in the same check as those that wait for it.
        self._wait_for_all()
        self._reporter.send("begin", name)
        check = Check(name)
        yield check
        self._reporter.send("result", check)

    @contextmanager
    def _measured(
        self,
        check: Check,
        engine: Any,
        bytes_per_parameter: int = training.BYTES_PER_PARAMETER,
        may_allocate: bool = False,
    ) -> Iterator[None]:
        check.device_memory_before = self._settled_memory()
        start = time.perf_counter()
        yield
        self._device.synchronize()
        check.seconds = time.perf_counter() - start
        check.bytes = bytes_per_parameter * training.parameter_count(engine)
        if check.blocked_seconds is None:
            check.blocked_seconds = check.seconds
        check.device_memory_after = self._settled_memory()
        if not may_allocate and check.memory_growth > _MEMORY_ALLOWANCE * self._device.sharers:
            check.problems.append(
                f"The device has {check.memory_growth >> 20:,} MiB more in use than before. "
                "If another program is using it too, run this again without that one."
            )

    def _settled_memory(self) -> int | None:
        """Ranks may share a device, so none works while any reads its memory."""
        self._device.empty_cache()
        self._wait_for_all()
        in_use = self._device.memory_in_use()
        self._wait_for_all()
        return in_use

    def _wait_for_all(self) -> None:
        """Unlike a collective, this names a rank that does not come, and takes no device memory."""
        with self._comm.operation("the selftest"):
            pass
