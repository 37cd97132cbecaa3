"""State that is offloaded to NVMe is saved and loaded in place."""

import os
import threading

import pytest
import torch
from torch import nn

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, Run, assert_continues, make_engine, train
from tests.support.oracle import engine_state
from tests.support.ranks import error_of, run_ranks

pytestmark = pytest.mark.slow
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}


class Wide(nn.Module):
    """DeepSpeed swaps only what has at least 1 MiB a rank. The vectors and the ends stay in memory."""

    def __init__(self, layers=2, frozen=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(models.VOCABULARY, 1031), nn.Linear(1031, models.VOCABULARY)
        self.body = nn.Sequential(*(nn.Linear(1031, 1031) for _ in range(layers + frozen)))
        self.body[0].requires_grad_(not frozen)

    def forward(self, input_ids, labels):
        logits = self.head(torch.tanh(self.body(self.embed(input_ids))))
        return {"loss": nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())}


def nvme(world, folder, precision="fp32", params=False, config=ADAM, **optimizer):
    place = {"device": "nvme", "nvme_path": str(folder)}
    zero = {"offload_optimizer": place | {"buffer_count": 9} | optimizer, "sub_group_size": 400_000}
    if params:
        zero["offload_param"] = place | {"buffer_size": 1_100_000, "max_in_cpu": 100_000}
    return Layout(world, 3, precision, zero | {"reduce_bucket_size": 2_000_000}, config)


def state_of(engine):
    """The usual oracle, once DeepSpeed has swapped each sub group in."""
    wrapper = engine.optimizer
    if not getattr(wrapper, "swap_optimizer", False):
        return engine_state(engine)
    state = engine_state(engine)
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            for slot in ("exp_avg", "exp_avg_sq"):
                state[f"{slot}/{name}"] = wrapper.get_full_hp_param(param, slot).clone()
    return state


def run(layout, folder, seed, before, act):
    def work():
        engine = make_engine(layout, Wide, seed)
        if "offload_optimizer" in layout.zero:
            assert engine.optimizer._swappable_optimizer_subgroup(0)
        if "offload_param" in layout.zero:
            assert {layer.weight.ds_tensor.final_location for layer in engine.module.body} == {"nvme"}
        train(engine, before)
        act(engine, folder)
        return Run(state_of(engine), train(engine, range(3, 6)), state_of(engine))

    return run_ranks(layout.world, work)[0]


def save(layout, folder):
    return run(layout, folder, 1, range(3), lambda engine, folder: engine.save_unified(folder, gather_optimizer=True))


def resume(layout, folder, used):
    return run(layout, folder, 2, [100] * used, lambda engine, folder: engine.load_unified(folder))


def test_nvme_to_itself_and_to_no_offload(tmp_path):
    layout, folder = nvme(2, tmp_path / "swap"), tmp_path / "run"
    unbroken = save(layout, folder)
    gathered = torch.load(folder / "global_step3/optimizer.pt", weights_only=True)["state"]
    assert torch.equal(gathered["body.1.weight"]["exp_avg"], unbroken.state["exp_avg/body.1.weight"])
    assert gathered["body.1.weight"]["exp_avg"].any() and gathered["body.1.weight"]["step"] == 3
    assert_continues(resume(layout, folder, used=False), unbroken, tolerance=0)
    assert_continues(resume(Layout(3, 2), folder, used=False), unbroken, tolerance=1e-3)


def test_no_offload_to_nvme(tmp_path):
    unbroken = save(Layout(1, 1), tmp_path / "run")
    pipelined = nvme(3, tmp_path / "swap", pipeline_read=True, pipeline_write=True)
    for layout, used in [(pipelined, True), (nvme(1, tmp_path / "swap", params=True, config={}), False)]:
        assert_continues(resume(layout, tmp_path / "run", used), unbroken, tolerance=1e-3)


def test_parameters_on_nvme(tmp_path):
    layout = nvme(2, tmp_path / "swap", "bf16", params=True)
    unbroken = save(layout, tmp_path / "run")
    assert_continues(resume(layout, tmp_path / "run", used=True), unbroken, tolerance=0)
    assert_continues(resume(Layout(1, 3, "bf16"), tmp_path / "run", used=False), unbroken, tolerance=0.1)


def growth_during(action, *args):
    """The most by which the process's resident memory grew, mapped files included."""

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    seen, done = [resident()], threading.Event()

    def watch():
        while not done.wait(0.002):
            seen.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    action(*args)
    done.set()
    watcher.join()
    return max(seen) - seen[0]


def test_the_state_is_never_all_in_memory(tmp_path):
    def work():
        engine = make_engine(nvme(1, tmp_path / "swap"), lambda: Wide(layers=40, frozen=False))
        train(engine, [0])
        return [growth_during(act, tmp_path / "run") for act in (engine.save_unified, engine.load_unified)]

    state_bytes = 40 * 1031 * 1031 * 12
    growth = run_ranks(1, work)[0]
    print(f"State: {state_bytes >> 20} MiB. Growth in a save and a load: {[size >> 20 for size in growth]} MiB.")
    assert max(growth) < state_bytes / 3


def test_muon_on_nvme_is_refused_at_start(tmp_path):
    muon = {"optimizer": {"type": "Muon", "params": {"lr": 1e-2}}, "unified_checkpoint": True}
    layout = nvme(1, tmp_path, "bf16", config=muon)
    layout.zero["reduce_scatter"] = False
    kind, message = run_ranks(1, lambda: error_of(make_engine, layout, Wide))[0]
    assert kind is unified_ckpt.UnsupportedError and "NVMe" in message
