"""`Accelerator.save_state` and `load_state` on devices."""

import torch
from accelerate import Accelerator

from tests.support import models
from tests.support.engines import adamw
from tests.support.gpus import needs_gpus
from tests.support.oracle import assert_same_state, torch_state
from tests.support.ranks import run_ranks

pytestmark = needs_gpus


def test_a_run_in_fp16_with_dropout_goes_on_bit_for_bit(tmp_path):
    def work(resume):
        accelerator = Accelerator(mixed_precision="fp16", unified_checkpoint=True)
        model = models.build(lambda: models.llama(attention_dropout=0.3), seed=int(resume))
        model, optimizer = accelerator.prepare(model, adamw(models.two_groups(model)))
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel) and accelerator.device.type == "cuda"

        def train(steps):
            for step in steps:
                accelerator.backward(model(**models.batch(step, accelerator.process_index, 2)).loss)
                optimizer.step()
                optimizer.zero_grad()

        if resume:
            accelerator.load_state(tmp_path)
        else:
            train(range(2))
            accelerator.save_state(tmp_path)
        train(range(2, 4))
        return torch_state(model, optimizer.optimizer), accelerator.scaler.state_dict()

    (unbroken, scaler), (resumed, resumed_scaler) = (run_ranks(2, work, resume)[0] for resume in (False, True))
    assert_same_state(resumed, unbroken)
    assert resumed_scaler == scaler and scaler["_growth_tracker"] == 4
