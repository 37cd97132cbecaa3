"""A seeded sample of the sweep, and proof that the harness sees what it is there to see."""

import random

import pytest

from tests.differential import adapters, loops, optimizers
from tests.differential.case import BACKENDS, Case, Subject
from tests.differential.judge import judge
from unified_ckpt.adapters import rng, schedule

# Drawn only from what the `test` extra installs, so that every machine runs the same cases.
INSTALLED = {"prodigyopt", "dadaptation", "schedulefree", "pytorch_optimizer"}


def sample():
    """Of each group, one subject on each backend."""
    chooser = random.Random(0)
    for group in (optimizers.TRAINER_VALUES, optimizers.LIBRARIES, adapters.METHODS):
        subjects = [subject for subject in group if INSTALLED.issuperset(subject.needs) and not subject.refused_on]
        yield from map(Case, chooser.sample(subjects, len(BACKENDS)), BACKENDS)


def assert_passes(case):
    verdict = judge(case)
    if verdict.stock in ("not installed", "does not run"):
        pytest.skip(f"stock {verdict.stock}: {verdict.note}")
    assert verdict.faults == []
    assert verdict.same_layout is not None


@pytest.mark.slow
@pytest.mark.parametrize("case", list(sample()), ids=lambda case: case.name)
def test_never_worse_than_stock(case):
    assert_passes(case)


def test_a_scheduler_that_wraps_another():
    assert_passes(Case(Subject("wrapper", scheduler=loops.WarmupThenDecay), "plain"))


@pytest.mark.parametrize(
    ("owner", "words"),
    [(schedule, "the rates are"), (rng, "the losses are")],
    ids=["the schedule", "the generators"],
)
def test_a_resume_that_forgets_something_fails(monkeypatch, owner, words):
    monkeypatch.setattr(owner, "restore", lambda *args: None)
    verdict = judge(Case(Subject("dropout", model=loops.with_dropout), "plain"))
    assert verdict.stock == "exact" and any(words in fault for fault in verdict.faults)
