"""State that an engine keeps on the host while it trains on a device."""

import torch

import unified_ckpt
from tests.support import gpus
from tests.support.engines import OFFLOAD, Layout, make_engine, train
from tests.support.ranks import run_ranks

pytestmark = gpus.needs_gpus


def test_the_buffers_of_offload_states_are_neither_saved_nor_restored(tmp_path):
    def work():
        from deepspeed.runtime.zero.offload_states import offload_adam_states, reload_adam_states

        engine = make_engine(Layout(2, 3), seed=1)
        train(engine, range(2))
        # What `engine.offload_states()` does with the moments, which it offers only for FusedAdam.
        offload_adam_states(engine.basic_optimizer, "cpu")
        reload_adam_states(engine.basic_optimizer, gpus.device())
        assert all("exp_avg_offload_buffer" in state for state in engine.basic_optimizer.state.values())
        engine.save_unified(tmp_path)
        expected = train(engine, range(2, 4))
        engine.load_unified(tmp_path)
        slots = {slot for state in engine.basic_optimizer.state.values() for slot in state}
        return slots, train(engine, range(2, 4)) == expected

    assert run_ranks(2, work) == [({"step", "exp_avg", "exp_avg_sq"}, True)] * 2
    assert set(unified_ckpt.open(tmp_path).optimizer_state["gain"]) == {"step", "exp_avg", "exp_avg_sq"}


def test_offloaded_masters_give_the_weights_on_the_device(tmp_path):
    def work():
        first, second = (make_engine(Layout(1, 2, "bf16", zero=OFFLOAD), seed=seed) for seed in (1, 2))
        train(first, range(2))
        first.save_unified(tmp_path)
        second.load_unified(tmp_path)
        assert second.optimizer.single_partition_of_fp32_groups[0].is_cpu and not second.module.gain.is_cpu
        return all(map(torch.equal, first.module.parameters(), second.module.parameters()))

    assert run_ranks(1, work) == [True]
