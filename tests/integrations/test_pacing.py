"""A scheduler that moves faster or slower than it is stepped, after a resume with another global batch."""

from fractions import Fraction

import pytest
import torch
from torch.optim import lr_scheduler

from unified_ckpt.integrations.pacing import Pace, pace_of, set_pace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class StepsItself(lr_scheduler.StepLR):
    def step(self, epoch=None):
        return self.step(self.last_epoch + 1) if epoch is None else super().step(epoch)


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7),
    "one that calls its own step": lambda optimizer: StepsItself(optimizer, 1, 0.9),
}


def build(name):
    return SCHEDULERS[name](torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0))


def rate(scheduler):
    return scheduler.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_step_moves_at_the_pace_and_a_named_epoch_is_gone_to(name):
    paced, plain = build(name), build(name)
    set_pace(paced, Pace(Fraction(0), Fraction(2)))
    for call in (lambda: paced.step(), lambda: paced.step(None), lambda: paced.step(epoch=None)):
        call()
        plain.step()
        plain.step()
        assert rate(paced) == rate(plain)
    for call, epoch in ((lambda: paced.step(9), 9), (lambda: paced.step(epoch=3), 3)):
        call()
        plain.step(epoch)
        assert rate(paced) == rate(plain) and pace_of(paced).at == epoch
    paced.step()
    plain.step()
    plain.step()
    assert rate(paced) == rate(plain) and paced.state_dict() == plain.state_dict()
