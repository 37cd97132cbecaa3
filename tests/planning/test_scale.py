"""What a rank tells rank 0 in a save does not grow with the number of tensors."""

import marshal
from functools import partial

import pytest
import torch
from torch import nn
from transformers.optimization import Adafactor

from tests.support.engines import Layout, adamw, make_engine, micro_step
from tests.support.optimizers import NovoGrad
from tests.support.ranks import run_ranks
from unified_ckpt.comm.messages import Messenger


class Many(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(4, 4) for _ in range(count))

    def forward(self):
        return {"loss": sum(weight.square().sum() for weight in self.weights)}


@pytest.mark.parametrize(
    "optimizer",
    [adamw, partial(Adafactor, lr=1e-2, relative_step=False), NovoGrad],
    ids=["adam", "opaque", "by-rank"],
)
def test_a_ranks_messages_do_not_grow_with_the_tensors(tmp_path, optimizer):
    def work():
        sent, put = [], Messenger._put
        Messenger._put = lambda comm, key, prefix, message: (
            sent.append(len(marshal.dumps(message, 2))),
            put(comm, key, prefix, message),
        )
        for count in (5, 50):
            engine = make_engine(Layout(2, 3, optimizer=optimizer), partial(Many, count))
            micro_step(engine, {})
            sent.clear()
            engine.save_unified(tmp_path / str(count))
            yield sum(sent)

    few, many = run_ranks(2, lambda: list(work()))[1]
    assert 0 < many < few + 200
