"""A checkpoint on an epoch's last step: that epoch's callbacks and evaluation happen once, as in the unbroken run."""

import pytest

from tests.differential.case import Case
from tests.differential.judge import judge
from tests.differential.loops import EPOCH_ENDS

QUICK = ("a save before the epoch's evaluation", "a stream, saved after the epoch's evaluation")


def cases():
    for subject in EPOCH_ENDS:
        marks = () if subject.name in QUICK else pytest.mark.slow
        yield pytest.param(Case(subject, "plain"), id=subject.name, marks=marks)
    by_name = {subject.name: subject for subject in EPOCH_ENDS}
    for name, backend in (("an epoch's evaluation without dropout", "zero2"), ("epochs that a callback ends", "ddp")):
        case = Case(by_name[name], backend)
        yield pytest.param(case, id=case.name, marks=pytest.mark.slow)


@pytest.mark.parametrize("case", list(cases()))
def test_the_resumed_run_is_the_unbroken_one(case):
    verdict = judge(case)
    assert verdict.faults == []
    assert verdict.same_layout == "unbroken"
