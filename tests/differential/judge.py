"""Runs a case in every way, and holds the runs against each other."""

import importlib
import math
import pickle
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

from tests.differential import files, program, state
from tests.differential.program import SERIES, Run, Trace
from tests.support.ranks import run_ranks

RANKS, OTHER_RANKS = 2, 3
LOSS_TOLERANCE = 1e-4
# Seconds. Stock hangs in a few cases, and the sweep waits this long for each.
GROUP_TIMEOUT = 40

STOCK = Run("stock", switch=False)
OURS = Run("ours", switch=True)
OURS_RESUMED = Run("ours resumed", switch=True, resumes=OURS)
STOCK_RESUMED = Run("stock resumed", switch=False, resumes=STOCK)
RESHARDED = Run("ours resharded", switch=True, resumes=OURS)
STOCK_ON_OTHER_RANKS = Run("stock on other ranks", switch=False)


@dataclass
class Verdict:
    # "exact", "inexact", "does not resume", "does not run" or "not installed".
    stock: str
    # What the resume on the same layout equals: "unbroken" or "stock".
    same_layout: str | None = None
    # "reshards", "same cut" if only the resume on another rank count was refused, or "refused" if the first run was.
    other_ranks: str | None = None
    # What we got wrong. Empty if the case passes.
    faults: list = field(default_factory=list)
    # Why stock failed, or why we refused.
    note: str = ""


def judge(case):
    try:
        for module in case.subject.needs:
            importlib.import_module(module) if isinstance(module, str) else module()
    except ModuleNotFoundError as error:
        return Verdict("not installed", note=str(error))
    with tempfile.TemporaryDirectory() as root:
        runs = _Runs(case, Path(root))
        runs.launch(1 if case.backend == "plain" else RANKS, [STOCK, OURS, OURS_RESUMED, STOCK_RESUMED])
        verdict = _judge_stock(runs)
        if verdict.stock == "does not run":
            return verdict
        if OURS in runs.traces and (refusal := runs.traces[OURS].refusal):
            verdict.other_ranks, verdict.note = "refused", refusal
            if case.backend not in case.subject.refused_on:
                verdict.faults.append(f"the run was refused: {refusal}")
            return verdict
        _judge_same_layout(runs, verdict)
        if case.backend != "plain" and OURS in runs.traces:
            _judge_other_ranks(runs, verdict)
        return verdict


class _Runs:
    """The traces of a case's runs, and the errors of those that failed."""

    def __init__(self, case, root):
        self.case, self.root, self.traces, self.errors = case, root, {}, {}

    def launch(self, ranks, runs):
        """One launch of ranks serves all the runs, until one fails or is refused and leaves them in doubt."""
        while runs:
            error = None
            try:
                run_ranks(ranks, self._on_rank, runs, ranks, seconds=300, group_timeout=GROUP_TIMEOUT)
            except AssertionError as failure:
                error = str(failure)
            while runs and self._file(runs[0]).exists():
                self.traces[runs[0]] = pickle.loads(self._file(runs[0]).read_bytes())
                runs = runs[1:]
            if runs and error:
                self.errors[runs[0]] = error
                runs = runs[1:]
            runs = [run for run in runs if self._can_run(run)]

    def _can_run(self, run):
        if STOCK in self.errors:
            return False
        saver = run.resumes
        return saver is None or not (saver in self.errors or (saver in self.traces and self.traces[saver].refusal))

    def _on_rank(self, runs, ranks):
        rank = dist.get_rank()
        for run in runs:
            trace = program.train(self.case, run, self.root, rank, ranks)
            if run == STOCK and not all(math.isfinite(loss) for _, loss in trace.losses + trace.evaluations):
                raise FloatingPointError("the loss is not finite")
            if rank == 0:
                self._file(run).write_bytes(pickle.dumps(trace))
            if trace.refusal:
                return

    def _file(self, run):
        return self.root / f"{run.name}.trace"

    def failure(self, run):
        return f"{run.name} failed: {self.errors[run]}"


def _judge_stock(runs):
    for run, outcome in ((STOCK, "does not run"), (STOCK_RESUMED, "does not resume")):
        if run in runs.errors:
            raised = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", runs.errors[run], re.MULTILINE)
            return Verdict(outcome, note=(raised or [runs.errors[run]])[0][:300])
    gaps = _differences(_resumed_part(runs.traces[STOCK_RESUMED]), _rest_of(runs.traces[STOCK], runs.case))
    return Verdict("inexact", note=gaps[0][:300]) if gaps else Verdict("exact")


def _judge_same_layout(runs, verdict):
    traces = runs.traces
    if OURS in runs.errors:
        verdict.faults.append(runs.failure(OURS))
        return
    verdict.faults += [f"with the switch on, {gap}" for gap in _differences(traces[OURS], traces[STOCK])]
    if OURS_RESUMED in runs.errors:
        verdict.faults.append(runs.failure(OURS_RESUMED))
    elif traces[OURS_RESUMED].refusal:
        verdict.faults.append(f"the same layout was refused: {traces[OURS_RESUMED].refusal}")
    elif not (gaps := _differences(_resumed_part(traces[OURS_RESUMED]), _rest_of(traces[STOCK], runs.case))):
        verdict.same_layout = "unbroken"
    elif STOCK_RESUMED in traces and not _differences(traces[OURS_RESUMED], traces[STOCK_RESUMED]):
        verdict.same_layout = "stock"
    else:
        verdict.faults += [f"after the resume, {gap}" for gap in gaps]


def _judge_other_ranks(runs, verdict):
    runs.launch(OTHER_RANKS, [RESHARDED])
    if RESHARDED in runs.errors:
        verdict.faults.append(runs.failure(RESHARDED))
        return
    saved, resharded = runs.traces[OURS], runs.traces[RESHARDED]
    if resharded.refusal:
        verdict.other_ranks, verdict.note = "same cut", resharded.refusal
        verdict.faults += _refusal_faults(runs.case, saved, resharded)
        return
    verdict.other_ranks = "reshards"
    if changed := state.differences(resharded.state, saved.state):
        verdict.faults.append(f"on {OTHER_RANKS} ranks, {len(changed)} values were not restored: {changed[:5]}")
    # A resume that is only as good as stock's has left the unbroken run already.
    goal = _resumed_part(runs.traces[OURS_RESUMED]) if verdict.same_layout == "stock" else _rest_of(saved, runs.case)
    if not runs.case.subject.random:
        verdict.faults += (f"on {OTHER_RANKS} ranks, {fault}" for fault in _training_faults(runs, resharded, goal))


def _training_faults(runs, resharded, goal):
    for name in ("rates", "events"):
        got, expected = getattr(_resumed_part(resharded), name), getattr(goal, name)
        if got != expected:
            yield f"the {name} are {got}, not {expected}"
            return
    gap = _loss_gap(resharded, goal)
    if not gap <= LOSS_TOLERANCE:
        runs.launch(OTHER_RANKS, [STOCK_ON_OTHER_RANKS])
        unbroken = runs.traces.get(STOCK_ON_OTHER_RANKS)
        allowed = _loss_gap(unbroken, runs.traces[STOCK]) if unbroken else 0
        if not gap <= allowed + LOSS_TOLERANCE:
            yield f"the loss is {gap:.2g} off, and that of an unbroken run {allowed:.2g}"


def _refusal_faults(case, saved, refused):
    bound = saved.bound_to_shards
    if not bound and case.subject.state_follows_shard and case.backend != "ddp":
        bound = ["exp_avg", "state1"]
    if not bound:
        yield f"state that can be resharded was refused: {refused.refusal}"
    elif not any(name in refused.refusal for name in bound):
        yield f"the refusal names none of {bound[:9]}: {refused.refusal}"
    if not refused.untouched:
        yield "the weights changed before the refusal"


def _loss_gap(got, expected):
    gaps = []
    for series in ("losses", "evaluations"):
        wanted = dict(getattr(expected, series))
        gaps += [abs(loss - wanted[step]) for step, loss in getattr(got, series)]
    return math.nan if any(map(math.isnan, gaps)) else max(gaps, default=0)


def _rest_of(unbroken, case):
    """What an unbroken run did after the checkpoint that is resumed."""
    rest = Trace(**{name: getattr(unbroken, name)[unbroken.saved_at[name] :] for name in SERIES})
    rest.files = {step: found for step, found in unbroken.files.items() if step > case.subject.stop}
    return _resumed_part(rest)


def _resumed_part(trace):
    """Without the events that any call of `train` begins with, in mid-epoch too."""
    events = [(step, event) for step, event in trace.events if event not in ("on_train_begin", "on_epoch_begin")]
    return Trace(trace.losses, trace.rates, trace.evaluations, events, trace.files)


def _differences(got, expected):
    gaps = [
        f"the {name} are {getattr(got, name)}, not {getattr(expected, name)}"
        for name in SERIES
        if getattr(got, name) != getattr(expected, name)
    ]
    return gaps + files.differences(got.files, expected.files)
