"""Smaller checkpoints from every kind of job, resumed on other layouts and read by the commands."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from safetensors.torch import load_file

import unified_ckpt
from tests.support import models, split_jobs
from tests.support.engines import OFFLOAD, Layout, Run, adamw, make_engine, resume_run, save_run, train
from tests.support.faults import on_nodes
from tests.support.lossy import BOUNDS, assert_rounded
from tests.support.oracle import assert_same_state, engine_state, torch_state
from tests.support.plain import train_plain, wrapped
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.split_jobs import Grid, Hand
from tests.support.stock import SAMPLES, command, opened_state, report
from tests.support.trainers import arguments, assert_same_run, resumed_copy, run_trainer
from unified_ckpt import OptionError

SMALLEST = {"optimizer_precision": "int4", "save_master_weights": False}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def assert_resumed(resumed, unbroken, folder, precision, masters=True):
    """The job holds just what the checkpoint decodes to, and goes on close to the unbroken run."""
    assert_rounded(resumed.state, unbroken.state, precision, masters)
    assert_same_state(resumed.state, opened_state(folder), skip=["live/"])
    assert resumed.losses == pytest.approx(unbroken.losses, abs=0.05)


@pytest.mark.parametrize(
    "saved, resumed, precision, masters, background",
    [
        (Layout(2, 2, "bf16"), Layout(3, 3, "bf16"), "int4", False, False),
        (Layout(3, 3, "bf16"), Layout(2, 1, "bf16"), "int8", False, True),
        (Layout(2, 0, "fp16"), Layout(1, 0, "fp16"), "exact", False, True),
        (Layout(2, 1), Layout(3, 0), "bf16", True, False),
    ],
    ids=str,
)
def test_an_engine_resumes_on_another_layout(tmp_path, saved, resumed, precision, masters, background):
    def work():
        engine = make_engine(saved, seed=1)
        train(engine, range(3))
        options = {"optimizer_precision": precision, "save_master_weights": masters, "async_save": background}
        state, pending = engine_state(engine), engine.save_unified(tmp_path, gather_optimizer=True, **options)
        losses = train(engine, range(3, 6))
        pending.wait()
        return Run(state, losses, {})

    unbroken = run_ranks(saved.world, work)[0]
    assert_resumed(resume_run(resumed, tmp_path), unbroken, tmp_path, precision, masters)
    gathered = torch.load(tmp_path / "global_step3/optimizer.pt", weights_only=True)["state"]
    found = {f"{slot}/{name}": value for name, state in gathered.items() for slot, value in state.items()}
    assert_same_state(found, opened_state(tmp_path), skip=["weight/"])
    command("verify", tmp_path)


def test_model_parallel_jobs_resume_on_another_grid(tmp_path):
    def save():
        job = split_jobs.Job(Grid(tp=2, pp=2), Hand(), seed=1)
        job.train(range(3))
        job.save(tmp_path, optimizer_precision="int8")
        return job.carry_on()

    def resume():
        job = split_jobs.Job(Grid(2, dp=3), Hand(), seed=2)
        job.load(tmp_path)
        return job.carry_on()

    unbroken = run_ranks(4, save)[0]
    assert_rounded((resumed := run_ranks(3, resume)[0]).state, unbroken.state, "int8")
    assert resumed.losses == pytest.approx(unbroken.losses, abs=1e-3)


def test_ddp_shares_the_writing_and_resumes_under_fsdp2_and_accelerate(tmp_path):
    def save():
        model, optimizer = wrapped("ddp", seed=1)
        train_plain(model, optimizer, range(3))
        unified_ckpt.save(tmp_path / "ddp", model, optimizer, optimizer_precision="int4")
        return torch_state(model, optimizer)

    def resume():
        model, optimizer = wrapped("fsdp2", seed=2)
        with logged() as warnings:
            unified_ckpt.load(tmp_path / "ddp", model, optimizer)
        unified_ckpt.save(tmp_path / "fsdp2", model, optimizer, optimizer_precision="bf16")
        sharded = torch_state(model, optimizer)
        accelerator = Accelerator(cpu=True, unified_checkpoint={"optimizer_precision": "int8"})
        model = models.build(models.llama, 3)
        model, optimizer = accelerator.prepare(model, adamw(models.two_groups(model)))
        unified_ckpt.load(tmp_path / "ddp", model, optimizer.optimizer)
        accelerator.save_state(tmp_path / "accelerate")
        accelerator.load_state(tmp_path / "accelerate")
        return sharded, torch_state(model, optimizer.optimizer), warnings

    true = run_ranks(2, save)[0]
    sharded, accelerated, warnings = run_ranks(3, resume)[0]
    assert_rounded(sharded, true, "int4")
    assert_rounded(opened_state(tmp_path / "fsdp2"), sharded, "bf16")
    assert_rounded(accelerated, sharded, "int8")
    assert len(warnings) == 1 and "lossy: the optimizer state was rounded to int4" in warnings[0]
    for path in tmp_path.glob("ddp/*/rank-*"):
        assert sum(name.startswith("optimizer.") for name in load_file(path)) >= 3


def test_trainer_resumes_on_another_rank_count(tmp_path):
    settings = {"bf16": True, "max_steps": 5, "unified_checkpoint_config": SMALLEST}
    whole = run_trainer(2, tmp_path / "run", "zero2", **settings)
    resumed = resumed_copy(tmp_path, 3, 1, "zero3", **settings)
    assert_rounded(resumed.states["start"], whole.states[3], "int4", masters=False)
    assert_same_run(resumed, whole, after=3, tolerance=0.05)
    assert any("lossy" in text for text in resumed.warnings)
    for name, weight in load_file(tmp_path / "run/checkpoint-3/model.safetensors").items():
        assert torch.equal(weight, whole.states[3][f"live/{name}"])


def test_the_sizes_against_a_stock_bf16_zero2_checkpoint(tmp_path):
    def work():
        engine = make_engine(
            Layout(2, 2, "bf16", zero={"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}), wide
        )
        engine.backward(sum(param.float().square().sum() for param in engine.parameters()))
        engine.step()
        engine.save_checkpoint(tmp_path / "stock")
        engine.save_unified(tmp_path / "int8", optimizer_precision="int8")
        engine.save_unified(tmp_path / "int4", **SMALLEST)

    wide = partial(models.llama, hidden_size=384, intermediate_size=1024, num_hidden_layers=2)
    run_ranks(2, work)
    command("convert", tmp_path / "stock", tmp_path / "converted", "--optimizer-precision=int4", "--no-master-weights")
    assert list(tmp_path.glob("stock/*/*optim_states.pt"))
    for name, saving in [("int8", 0.55), ("int4", 0.77), ("converted", 0.77)]:
        assert size_of(tmp_path / name) <= (1 - saving) * size_of(tmp_path / "stock"), name
    sizes = report("inspect", tmp_path / "int4")["bytes"]
    assert sum(sizes.values()) == pytest.approx(size_of(tmp_path / "int4"), rel=0.01)


def test_the_ranks_agree_on_what_is_stored_exactly_and_on_the_options(tmp_path):
    def work():
        engine = make_engine(Layout(2, 2, "bf16"))
        train(engine, range(2))
        odd = dist.get_rank() == 1
        errors = [
            error_of(engine.save_unified, tmp_path, **options if odd else {})
            for options in ({"optimizer_precision": "int8"}, {"save_master_weights": False})
        ]
        if odd:
            next(iter(engine.optimizer.optimizer.state.values()))["exp_avg_sq"][0] = torch.inf
        with logged() as warnings:
            engine.save_unified(tmp_path, optimizer_precision="int8")
        return errors, warnings, engine_state(engine)

    (errors, warnings, true), (others, _, _) = run_ranks(2, work)
    assert errors == others and {kind for kind, _ in errors} == {OptionError}
    assert "optimizer_precision: rank 0 has 'exact', rank 1 has 'int8'" in errors[0][1]
    assert "save_master_weights: rank 0 has True, rank 1 has False" in errors[1][1]
    assert len(warnings) == 2 and "of embed.weight is stored exactly" in warnings[0] and "infinite" in warnings[1]
    stored = opened_state(tmp_path)
    exact = {key for key in stored if key.startswith("exp_avg") and torch.equal(stored[key], true[key])}
    assert exact == {"exp_avg/embed.weight", "exp_avg_sq/embed.weight"}


def test_an_unknown_precision_is_refused_at_start_up(tmp_path):
    def work():
        options = {"optimizer_precision": "int3"}
        return [
            error_of(make_engine, Layout(1, 2, config={"unified_checkpoint": options})),
            error_of(Accelerator, cpu=True, unified_checkpoint=options),
            error_of(arguments, tmp_path, "ddp", unified_checkpoint_config=options),
        ]

    assert all(kind is OptionError and "'int3'" in text and "'int4'" in text for kind, text in run_ranks(1, work)[0])
    assert "'int4'" in command("convert", tmp_path, tmp_path / "out", "--optimizer-precision", "int3", code=2)


def test_without_masters_a_weight_edited_in_place_is_the_one_stored(tmp_path):
    def work():
        engine = make_engine(Layout(1, 2, "bf16"))
        train(engine, range(2))
        engine.module.up.weight.data.fill_(3)
        engine.save_unified(tmp_path / "exact")
        engine.save_unified(tmp_path / "saved", save_master_weights=False)

    run_ranks(1, work)
    command("convert", tmp_path / "exact", tmp_path / "converted", "--no-master-weights")
    command("diff", tmp_path / "saved", tmp_path / "converted")
    assert torch.equal(
        unified_ckpt.open(tmp_path / "converted").weights["up.weight"], torch.full((11, 5), 3.0).bfloat16()
    )


def test_convert_shrinks_and_what_comes_of_a_lossy_checkpoint_says_so(tmp_path):
    stock, small = SAMPLES / "ds0.16-z2-roundrobin/checkpoint", tmp_path / "small"
    command("convert", stock, small, "--optimizer-precision", " INT4", "--no-master-weights")
    true = opened_state(stock)
    true |= {key.replace("weight/", "live/", 1): true[key].bfloat16() for key in true if key.startswith("weight/")}
    assert_rounded(opened_state(small), true, "int4", masters=False)
    assert "is lossy" in command("convert", small, tmp_path / "copy")
    command("diff", small, tmp_path / "copy")
    command("convert", small, tmp_path / "finer", "--optimizer-precision", "int8")
    for folder in (small, tmp_path / "copy", tmp_path / "finer"):
        assert report("inspect", folder)["lossy"] == unified_ckpt.open(folder).lossy == SMALLEST
        assert json.loads((folder / "unified_manifest.json").read_text())["lossy"].items() > SMALLEST.items()
        assert "optimizer_precision=int4" in command("inspect", folder)
    assert report("inspect", stock)["lossy"] is None and "lossy" not in command("inspect", stock).replace(
        str(stock), ""
    )

    assert "is lossy" in command("export", small, "--optimizer", tmp_path / "optimizer.safetensors", "--masters")
    exported = {
        key.replace("master/", "weight/"): value for key, value in load_file(tmp_path / "optimizer.safetensors").items()
    }
    assert_same_state(exported, opened_state(small))
    assert "is lossy" in command("convert", small, tmp_path / "u/step", "--to", "universal")
    assert "always exact" in command(
        "convert", stock, tmp_path / "v", "--to", "universal", "--no-master-weights", code=2
    )


def test_nodes_with_their_own_disks_come_back_in_another_order(tmp_path):
    def save():
        engine = make_engine(Layout(2, 2), large, seed=1)
        train(engine, range(2))
        engine.save_unified("run", optimizer_precision="int4", gather_optimizer=True)
        return engine_state(engine)

    def resume():
        engine = make_engine(Layout(3, 3), large, seed=2)
        engine.load_unified("run")
        return engine_state(engine)

    large = partial(models.Odd, vocabulary=20_000)
    true, resumed = on_nodes(tmp_path, "ab", save)[0], on_nodes(tmp_path, "cba", resume)[0]
    assert_rounded(resumed, true, "int4")
    gathered = torch.load(tmp_path / "a/run/global_step2/optimizer.pt", weights_only=True)["state"]
    assert torch.equal(gathered["embed.weight"]["exp_avg"], resumed["exp_avg/embed.weight"])


@pytest.mark.slow
def test_a_bucket_holds_one(s3_url):
    unbroken = save_run(Layout(2, 2, "bf16"), s3_url, save=SMALLEST)
    assert_resumed(resume_run(Layout(1, 3, "bf16"), s3_url), unbroken, s3_url, "int4", masters=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, zero, params",
    [("AdamW", OFFLOAD, {}), ("AdamW", {}, {}), ("Muon", {}, {"torch_adam": True, "momentum": 0.9})],
    ids=["cpu-adam", "fused-adam", "muon"],
)
def test_deepspeeds_own_optimizers_are_known(tmp_path, name, zero, params):
    config = {"optimizer": {"type": name, "params": {"lr": 1e-2, **params}}}
    options = {"optimizer_precision": "int8", "save_master_weights": False}
    unbroken = save_run(Layout(2, 2, "bf16", zero, config), tmp_path, models.llama, save=options)
    resumed = resume_run(Layout(1, 1, "bf16", zero, config), tmp_path, models.llama, used=False)
    assert_resumed(resumed, unbroken, tmp_path, "int8", masters=False)
    manifest = json.loads((tmp_path / "global_step3/unified_manifest.json").read_text())
    rows = zip(manifest["tensors"]["slot"], manifest["lossy"]["encoding"])
    assert all(encoding for slot, encoding in rows if slot.startswith("optimizer."))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_lions_first_moment_is_kept_beside_its_unused_second(tmp_path, precision):
    layout = Layout(2, 2, "bf16", OFFLOAD, {"optimizer": {"type": "Lion", "params": {"lr": 1e-3}}})
    true = save_run(layout, tmp_path, save={"optimizer_precision": precision}).state
    found = opened_state(tmp_path)
    firsts = [key for key in true if key.startswith("exp_avg/")]
    assert any(true[key].any() for key in firsts) and unified_ckpt.open(tmp_path).lossy
    for key in firsts:
        assert (found[key] - true[key]).abs().max() <= BOUNDS[precision][0] * true[key].abs().max(), key
        assert not true[key.replace("exp_avg", "exp_avg_sq", 1)].any()


def test_convert_keeps_two_moments_exact_where_the_files_do_not_show_them_to_be_adams(tmp_path):
    def work():
        engine = make_engine(Layout(2, 2), seed=1)
        train(engine, range(3))
        del engine.optimizer.param_groups[1]["eps"]  # Lion has none either
        engine.save_checkpoint(tmp_path / "stock")
        return engine_state(engine)

    true = run_ranks(2, work)[0]
    assert "stored exactly" in command("convert", tmp_path / "stock", tmp_path / "small", "--optimizer-precision=int4")
    found = opened_state(tmp_path / "small")
    assert_rounded(found, true, "int4")
    adams, unsure = (group["params"] for group in unified_ckpt.open(tmp_path / "small").param_groups)
    exact = {
        key.partition("/")[2] for key in found if key.startswith("exp_avg/") and torch.equal(found[key], true[key])
    }
    assert exact >= set(unsure) and not exact >= set(adams)
