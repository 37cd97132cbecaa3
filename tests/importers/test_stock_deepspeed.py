"""Checkpoints of stock DeepSpeed: old releases' samples, and those that the installed release writes."""

import argparse
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import unified_ckpt
from tests.support import models
from tests.support.engines import OFFLOAD, Layout, assert_continues, make_engine, resume_run, train
from tests.support.oracle import assert_same_state, engine_state, torch_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import SAMPLES, command, fingerprint, flip, opened_state, report, stock_run
from unified_ckpt import CorruptCheckpointError, MismatchError

ROUND_ROBIN = {"round_robin_gradients": True}
BF16_OPTIMIZER = {"config": {"data_types": {"grad_accum_dtype": "fp32"}}, "wrapper": "BF16_Optimizer"}
FUSED_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
AMSGRAD = partial(torch.optim.AdamW, lr=1e-2, amsgrad=True)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name",
    sorted(
        path.name
        for path in SAMPLES.glob("*")
        if (path / "adapter_config.json").exists() or path.name.startswith(("ds", "oldest"))
    ),
)
def test_samples_open_bit_equal_directly_and_converted(name, tmp_path):
    expected = load_file(SAMPLES / name / "expected.safetensors")
    if name.endswith("nofrozen"):
        expected = {key: value for key, value in expected.items() if not key.startswith("frozen/")}
    expected = {key.replace("master/", "weight/").replace("frozen/", "weight/"): v for key, v in expected.items()}
    command("convert", SAMPLES / name / "checkpoint", tmp_path / "unified")
    command("convert", tmp_path / "unified", tmp_path / "universal", "--to", "universal")
    for path in (SAMPLES / name / "checkpoint", tmp_path / "unified", tmp_path / "universal"):
        state = opened_state(path)
        assert {int(state.pop(key)) for key in list(state) if key.startswith("step/")} == {4 if "oldest" in name else 3}
        assert {key: value.dtype for key, value in state.items()} == {key: v.dtype for key, v in expected.items()}
        assert_same_state(state, expected)
        summary = report("inspect", path)
        assert (summary["step"], "frozen weights" in summary["absent"]) == (3, name.endswith("nofrozen"))
        assert report("verify", path)["without_checksums"] == []


@pytest.mark.parametrize(
    "saved, resumed, make_model",
    [
        (Layout(2, 1), Layout(3, 3), models.Odd),
        (Layout(3, 2, "bf16", ROUND_ROBIN), Layout(2, 2, "bf16"), models.llama),
        (Layout(2, 2, zero={"parameter_alignment": True}), Layout(1, 0), models.frozen),
        (Layout(3, 3, zero={"sub_group_size": 60}), Layout(2, 1, zero=ROUND_ROBIN), models.frozen),
        (Layout(2, 3, "fp16"), Layout(1, 2, "fp16"), models.Odd),
        (Layout(3, 1, "bf16", **BF16_OPTIMIZER), Layout(2, 3, "bf16"), models.Odd),
        (Layout(2, 2, zero={"elastic_checkpoint": True}), Layout(1, 3), models.Odd),
        (Layout(1, 0), Layout(2, 2), models.llama),
        (Layout(1, 0, "bf16"), Layout(2, 3, "bf16"), models.frozen),
        (Layout(2, 3, optimizer=SGD), Layout(1, 1, optimizer=SGD), models.Odd),
        (Layout(2, 1, optimizer=AMSGRAD), Layout(1, 3, optimizer=AMSGRAD), models.Odd),
        slow(Layout(12, 3), Layout(2, 2), models.frozen),
        slow(Layout(12, 2, zero=ROUND_ROBIN), Layout(1, 3), models.Odd),
        slow(Layout(2, 0, "bf16", config=FUSED_ADAM, wrapper="FP16_Optimizer"), Layout(3, 2, "bf16"), models.frozen),
        slow(Layout(1, 0, config=FUSED_ADAM), Layout(2, 3, config=FUSED_ADAM), models.Odd),
        slow(Layout(2, 2, zero=OFFLOAD, config=FUSED_ADAM), Layout(3, 3, zero=OFFLOAD, config=FUSED_ADAM), models.Odd),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_stock_checkpoint_resumes_on_another_layout(saved, resumed, make_model, tmp_path):
    unbroken = stock_run(saved, tmp_path, make_model)
    before = fingerprint(tmp_path)
    assert_same_state(opened_state(tmp_path), unbroken.state, skip=["live/"])
    assert_continues(resume_run(resumed, tmp_path, make_model), unbroken, 1e-5 if saved.precision == "fp32" else 0.03)
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize("layout", [Layout(2, 2, "fp16", ROUND_ROBIN), Layout(2, 3, "bf16")], ids=str)
@pytest.mark.slow
def test_the_same_layout_goes_on_exactly_directly_and_converted(layout, tmp_path):
    unbroken = stock_run(layout, tmp_path / "stock")
    command("convert", tmp_path / "stock", tmp_path / "converted")
    for name in ("stock", "converted"):
        assert_continues(resume_run(layout, tmp_path / name), unbroken, 0)


def test_the_exported_optimizer_file_is_the_live_gather(tmp_path):
    def work():
        engine = make_engine(Layout(3, 2, "bf16", ROUND_ROBIN))
        train(engine, range(2))
        engine.save_checkpoint(tmp_path / "run")
        unified_ckpt.gather_optimizer(tmp_path / "live.pt", engine, masters=True)

    run_ranks(3, work)
    command("export", tmp_path / "run", "--optimizer", tmp_path / "offline.pt", "--masters")
    live, offline = (torch.load(tmp_path / name) for name in ("live.pt", "offline.pt"))
    assert offline.pop("param_groups") == live.pop("param_groups")
    assert list(offline["state"]) == list(live["state"])
    torch.testing.assert_close(offline, live, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 3])
def test_lora_saved_without_its_base_resumes_on_the_live_base(stage, tmp_path):
    make = partial(models.lora, base_seed=5)
    unbroken = stock_run(Layout(2, stage), tmp_path / "stock", make, save={"exclude_frozen_parameters": True})
    command("convert", tmp_path / "stock", tmp_path / "converted")
    assert_continues(
        resume_run(Layout(1, 2), tmp_path / ("converted" if stage == 3 else "stock"), make), unbroken, 1e-5
    )


class Tracker:
    best = 0.25


SCHEDULED = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.02}}}


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory):
    folder, tracker = tmp_path_factory.mktemp("stock") / "my run", Tracker()
    tracker.best = 0.125
    client_state = {"epoch": 7, "args": argparse.Namespace(seed=3), "tracker": tracker}
    return folder, stock_run(Layout(2, 2, config=SCHEDULED), folder, save={"client_state": client_state})


@pytest.mark.parametrize(
    "layout, flag, is_stock",
    [
        (Layout(2, 2), False, True),
        (Layout(2, 2), True, False),
        (Layout(2, 2, zero=ROUND_ROBIN), False, False),
        (Layout(3, 3), False, False),
    ],
    ids=str,
)
def test_load_checkpoint_keeps_the_stock_loader_only_where_that_is_right(scheduled, layout, flag, is_stock):
    folder, unbroken = scheduled

    def work():
        engine = make_engine(replace(layout, config=SCHEDULED | {"unified_checkpoint": flag}), seed=2)
        with logged() as warnings:
            _, client = engine.load_checkpoint(folder)
        assert (engine.global_steps, engine.global_samples) == (3, 3 * models.GLOBAL_BATCH)
        assert (client["epoch"], client["args"].seed, client["tracker"].best) == (7, 3, 0.125)
        assert isinstance(client["tracker"], Tracker) == ("ds_version" in client) == is_stock
        return warnings, train(engine, range(3, 6))

    warnings, losses = run_ranks(layout.world, work)[0]
    assert losses == pytest.approx(unbroken.losses, abs=1e-5)
    assert any("test_stock_deepspeed.Tracker" in warning for warning in warnings) != is_stock


def test_load_checkpoint_keeps_custom_load_fn_and_first_launches(scheduled, tmp_path):
    models.llama().save_pretrained(tmp_path / "start")

    def work():
        calls = []
        engine = make_engine(Layout(2, 2, config=SCHEDULED | {"unified_checkpoint": True}))
        engine.load_checkpoint(scheduled[0], custom_load_fn=lambda src, dst: calls.append(dst.load_state_dict(src)))
        return len(calls), [engine.load_checkpoint(tmp_path / name) for name in ("nothing", "start")]

    assert run_ranks(2, work)[0] == (1, [(None, None)] * 2)


def test_load_checkpoint_reads_a_path_with_brackets_where_the_stock_loader_cannot(scheduled, tmp_path):
    folder = shutil.copytree(scheduled[0], tmp_path / "run [1]")
    assert run_ranks(2, lambda: make_engine(Layout(2, 2)).load_checkpoint(folder)[1]["epoch"]) == [7, 7]


@pytest.mark.slow
def test_state_that_is_not_elementwise_loads_on_its_own_layout_only(tmp_path):
    layout = Layout(2, 2, optimizer=partial(torch.optim.Adafactor, lr=1e-2), config={"unified_checkpoint": False})
    unbroken = stock_run(layout, tmp_path)

    def work(layout):
        engine = make_engine(replace(layout, config={"unified_checkpoint": True}), seed=2)
        if layout.world != 2:
            return error_of(engine.load_checkpoint, tmp_path)
        engine.load_checkpoint(tmp_path)
        return train(engine, range(3, 6))

    assert run_ranks(2, work, layout)[0] == unbroken.losses
    kind, message = run_ranks(1, work, replace(layout, world=1))[0]
    assert kind is MismatchError and "variance" in message


def test_nvme_swap_files_are_refused_by_name(scheduled, tmp_path):
    (shutil.copytree(scheduled[0], tmp_path / "run") / "global_step3/offloaded_tensors").mkdir()
    assert "NVMe" in command("inspect", tmp_path / "run", code=5)


@pytest.mark.slow
def test_muons_momenta_are_found_although_they_are_not_cut_like_the_masters(tmp_path):
    layout = Layout(3, 2, config={"optimizer": {"type": "Muon", "params": {"lr": 1e-2, "torch_adam": True}}})
    unbroken = stock_run(layout, tmp_path, models.llama, groups=lambda model: [{"params": list(model.parameters())}])
    assert any(key.startswith("momentum_buffer/") for key in unbroken.state)
    assert_same_state(opened_state(tmp_path), unbroken.state, skip=["live/"])


def test_a_plain_model_and_optimizer_take_a_stock_checkpoint(scheduled):
    model = models.build(models.Odd, 2)
    optimizer = torch.optim.AdamW(models.two_groups(model))
    unified_ckpt.load(scheduled[0], model, optimizer)
    assert_same_state(torch_state(model, optimizer), scheduled[1].state)
    with pytest.raises(MismatchError, match="exp_avg"):
        unified_ckpt.load(scheduled[0], model, SGD(models.two_groups(model)))


class Twins(nn.Module):
    """Layers of one shape, so that shapes do not tell which is frozen."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(models.VOCABULARY, 5)
        self.layers = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(3)))
        self.layers[1].requires_grad_(False)

    def forward(self, input_ids, labels):
        return {"loss": self.layers(self.embed(input_ids)).square().mean()}


def test_stage_0_names_come_from_the_live_job_where_the_files_leave_doubt(tmp_path):
    unbroken = stock_run(Layout(1, 0), tmp_path / "run", Twins)
    assert "by number" in report("inspect", tmp_path / "run")["absent"][0]
    assert "by number" in command("export", tmp_path / "run", "--optimizer", tmp_path / "o.pt", code=5)
    assert "--allow-no-optimizer" in command("convert", tmp_path / "run", tmp_path / "out", code=5)
    assert_continues(resume_run(Layout(2, 3), tmp_path / "run", Twins), unbroken, 1e-5)


@pytest.mark.slow
def test_stage_3_buffers_stay_with_their_ranks(tmp_path):
    def work(load):
        engine = make_engine(Layout(2, 3), seed=int(load))
        if load:
            engine.load_unified(tmp_path / "converted")
        else:
            engine.module.shift += torch.distributed.get_rank()
            engine.save_checkpoint(tmp_path / "stock", client_state={"rank": torch.distributed.get_rank()})
        return engine.module.shift.tolist(), load and engine.load_unified(tmp_path / "stock")[1]

    saved = run_ranks(2, work, False)
    command("convert", tmp_path / "stock", tmp_path / "converted")
    assert run_ranks(2, work, True) == [(shift, {"rank": rank}) for rank, (shift, _) in enumerate(saved)]


@pytest.mark.parametrize("way", ["tag folder", "no latest", "newline", "windows", "symlinks", "slash"])
def test_every_way_to_point_at_a_checkpoint(scheduled, tmp_path, way):
    path = shutil.copytree(scheduled[0], tmp_path / "a [b] *")
    shutil.copytree(SAMPLES / "oldest-z2/checkpoint/global_step3", path / "global_step2")
    if way == "no latest":
        (path / "latest").unlink()
    elif way in ("newline", "windows"):
        (path / "latest").write_bytes(b"global_step3\n" if way == "newline" else b"\xef\xbb\xbfglobal_step3\r\n")
    elif way == "symlinks":
        for file in list(path.glob("global_step3/*")):
            file.symlink_to(file.rename(tmp_path / f"blob{len(file.name)}{file.name[13]}"))
        (tmp_path / "link").symlink_to(path)
    path = {"tag folder": path / "global_step3", "symlinks": tmp_path / "link", "slash": f"{path}/"}.get(way, path)
    assert_same_state(opened_state(path), scheduled[1].state, skip=["live/"])


@pytest.fixture(
    scope="module",
    params=[(2, models.Odd, None), (3, models.frozen, None), (1, models.Odd, SGD)],
    ids=["z2", "z3", "sgd"],
)
def two_saves(request, tmp_path_factory):
    stage, make_model, optimizer = request.param
    folder, layout = tmp_path_factory.mktemp("two"), Layout(2, stage)

    def work():
        engine = make_engine(replace(layout, optimizer=optimizer or layout.optimizer), make_model)
        for step in range(2):
            train(engine, [step])
            engine.save_checkpoint(folder)
        return engine_state(engine)

    run_ranks(2, work)
    return folder


@pytest.mark.parametrize("file", ["*rank_1_*optim_states.pt", "*model_states.pt"])
@pytest.mark.parametrize(
    "fault, said",
    [("missing", "is missing"), ("older", "different saves"), ("cut", "truncated"), ("pointer", "Git LFS")],
)
def test_a_bad_file_is_named(two_saves, tmp_path, file, fault, said):
    folder = shutil.copytree(two_saves / "global_step2", tmp_path / "tag")
    path = max(folder.glob(file))
    data = {"older": (two_saves / "global_step1" / path.name).read_bytes(), "cut": path.read_bytes()[:-200]}
    path.write_bytes(data.get(fault, b"version https://git-lfs.github.com/spec/v1\n"))
    if fault == "missing":
        path.unlink()
    with pytest.raises(CorruptCheckpointError, match=said) as caught:
        unified_ckpt.open(folder)
    assert path.name in str(caught.value) or "model file" in str(caught.value)


def test_a_flipped_bit_is_found_and_the_resume_takes_the_save_before(tmp_path):
    def save():
        engine = make_engine(Layout(2, 2), partial(models.Odd, 2000))
        for step in range(2):
            train(engine, [step])
            engine.save_checkpoint(tmp_path / "run")

    def resume():
        engine = make_engine(Layout(3, 3), partial(models.Odd, 2000))
        return error_of(engine.load_unified, tmp_path / "run", "global_step2"), engine.load_unified(tmp_path / "run")[0]

    run_ranks(2, save)
    path = next(tmp_path.glob("run/global_step2/*rank_1_*optim_states.pt"))
    flip(path, 0.25)
    for args in (["verify"], ["convert", tmp_path / "out"], ["export", "--optimizer", tmp_path / "o.pt", "--masters"]):
        assert path.name in command(args[0], tmp_path / "run", *args[1:], code=4)
    assert [entry.name for entry in tmp_path.iterdir()] == ["run"]
    for (kind, message), loaded in run_ranks(3, resume):
        assert kind is CorruptCheckpointError and path.name in message and loaded.endswith("global_step1")


def test_without_optimizer_files_the_weights_are_left_and_the_loss_is_named(scheduled, tmp_path):
    folder = shutil.copytree(scheduled[0], tmp_path / "run", ignore=shutil.ignore_patterns("*optim_states.pt"))
    model = models.build(models.Odd, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(MismatchError, match=r"optim_states\.pt\) are missing"):
        unified_ckpt.load(folder, model, optimizer)
    unified_ckpt.load(folder, model, optimizer, load_optimizer_states=False)
    assert torch.equal(model.up.weight, scheduled[1].state["live/up.weight"])
    assert "no optimizer state" in command("export", folder, "--optimizer", tmp_path / "o.pt", code=5)
