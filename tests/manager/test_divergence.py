"""A save notices weights that have become NaN or infinite, and a diverged run does not push out its last good save."""

import math
import random
import re
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import TrainerCallback

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, make_engine
from tests.support.faults import MANIFEST, flip, names_in, resumed_step, save_steps, scheduled_engine, whole_state
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import command, report
from tests.support.trainers import assert_same_run, fit
from unified_ckpt.format.safetensors import as_bytes
from unified_ckpt.manager.registry import registry
from unified_ckpt.saving.background import OPTIONAL
from unified_ckpt.saving.divergence import is_finite


def spoil_a_shard(engine):
    """One element of the last rank's masters. The next step spreads it over the model."""
    if dist.get_rank() == dist.get_world_size() - 1:
        optimizer = engine.optimizer
        flats = getattr(optimizer, "single_partition_of_fp32_groups", None) or optimizer.fp32_partitioned_groups_flat
        flats[0].data[0] = math.nan


def save_as(engine, folder, tag, **options):
    engine.save_unified(folder, tag, client_state={"step": tag}, **options).wait()


def test_the_bits_tell_what_torch_does():
    chance = random.Random(0)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        most = torch.finfo(dtype).max
        edges = [0.0, -0.0, 1.0, -1.0, most, -most, math.inf, -math.inf, math.nan, -math.nan]
        for _ in range(200):
            values = torch.tensor(chance.choices(edges, [6] * 6 + [1] * 4, k=chance.randint(1, 9)), dtype=dtype)
            assert is_finite(as_bytes(values), dtype) == values.isfinite().all(), values


@pytest.mark.parametrize(
    "layout, options",
    [(Layout(2, 2, "bf16"), {}), pytest.param(Layout(2, 3), {"async_save": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_retention_keeps_the_last_good_save_through_restarts(tmp_path, layout, options):
    options = options | {"keep_last": 1}

    def work():
        engine = scheduled_engine(layout, 1)
        states = save_steps(engine, tmp_path, 2, **options)
        spoil_a_shard(engine)
        with logged() as on_save:
            save_as(engine, tmp_path, "bad", **options)
            save_as(engine, tmp_path, "worse", **options)
        kept = [names_in(tmp_path)]

        # The weights that a restart loads are not those that the run began with.
        engine = scheduled_engine(layout, 2)
        with logged() as on_load:
            assert engine.load_unified(tmp_path)[1] == {"step": "worse"}
        save_as(engine, tmp_path, "worst", **options)
        kept.append(names_in(tmp_path))

        assert resumed_step(engine, tmp_path, states, tag="global_step2") == 2
        save_steps(engine, tmp_path, 1, **options)
        return on_save, on_load, [*kept, names_in(tmp_path)]

    on_save, on_load, kept = run_ranks(2, work)[0]
    assert kept == [
        ["global_step2", "latest", "worse"],
        ["global_step2", "latest", "worst"],
        ["global_step3", "latest"],
    ]
    assert len(on_save) == 1 and "The run has diverged: there are NaN or infinite values in" in on_save[0]
    assert len(on_load) == 1 and "worse: the run had diverged" in on_load[0]


class Masked(models.Odd):
    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0.0, -math.inf, math.nan]))


def test_a_weight_that_began_so_is_no_divergence_after_a_resume_either(tmp_path):
    def work():
        engine = make_engine(Layout(1, 2, config={"unified_checkpoint": True}), Masked)
        engine.save_unified(tmp_path, "first")
        model = Masked()
        unified_ckpt.load(tmp_path, model)
        unified_ckpt.save(tmp_path / "second", model)

    run_ranks(1, work)
    assert [report("inspect", tmp_path / name)["diverged"] for name in ("first", "second")] == [False, False]


def test_moments_only_warn_and_the_commands_show_both(tmp_path):
    def work():
        model, critic = nn.Linear(3, 3), nn.Linear(3, 3)
        model.mask = nn.Parameter(torch.tensor([0.0, -math.inf]))
        model.register_buffer("smallest", torch.tensor(math.nan))
        optimizer = torch.optim.Adam(model.parameters())
        model.weight.grad = torch.full((3, 3), 1e30)  # its square overflows
        optimizer.step()
        with logged() as warnings:
            unified_ckpt.save(tmp_path / "spike", model, optimizer, parts={"critic": critic})
            critic.bias.data[1] = -math.inf
            unified_ckpt.save(tmp_path / "diverged", model, optimizer, parts={"critic": critic})
        return warnings

    warnings = run_ranks(1, work)[0]
    assert "in the moments of weight" in warnings[0] and "diverged in the part 'critic'" in warnings[1]
    command("convert", tmp_path / "diverged", tmp_path / "converted")
    for verb in ("inspect", "verify"):
        assert [report(verb, tmp_path / name)["diverged"] for name in ("spike", "converted")] == [False, True]
        assert "infinite values in the moments of weight" in command(verb, tmp_path / "spike")
        assert "infinite values in bias of the part 'critic'" in command(verb, tmp_path / "diverged")


def test_a_list_of_places_stops_or_goes_back(tmp_path):
    places = [tmp_path / "fast", tmp_path / "durable"]

    def work():
        engine = scheduled_engine(Layout(1, 2), 1)
        states = save_steps(engine, places[1], 1) | save_steps(engine, places[0], 1, keep_last=1)
        spoil_a_shard(engine)
        save_as(engine, places[1], "bad")
        save_as(engine, places[0], "worse", keep_last=1)
        save_as(engine, tmp_path / "alone", "bad")

        engine = scheduled_engine(Layout(1, 2), 2)
        before = whole_state(engine)
        errors = [
            error_of(engine.load_unified, places),
            error_of(engine.load_unified, [tmp_path / "alone"], on_divergence="go_back"),
        ]
        assert_same_state(whole_state(engine), before)
        with logged() as warnings:
            assert resumed_step(engine, places, states, on_divergence="go_back") == 2
        # The run has left the diverged saves behind.
        states |= save_steps(engine, places[0], 1, keep_last=1)
        assert resumed_step(engine, places, states) == 3
        return errors, warnings

    (stopped, nowhere), warnings = run_ranks(1, work)[0]
    assert stopped[0] is nowhere[0] is unified_ckpt.DivergedError
    assert "worse has diverged" in stopped[1] and f"The last good one is {places[0] / 'global_step2'}." in stopped[1]
    assert "No earlier checkpoint is good" in nowhere[1]
    assert ["has diverged" in warning for warning in warnings] == [True, True, False]


def test_a_save_whose_manifest_cannot_be_read_is_not_named_as_the_last_good_one(tmp_path):
    def work():
        model = nn.Linear(3, 3)
        for step in (1, 2, 3):
            unified_ckpt.save(tmp_path / f"step-{step}", model)
            model.bias.data[0] = math.nan
        flip(tmp_path / "step-2" / MANIFEST)
        return error_of(unified_ckpt.load, [tmp_path], model)

    assert f"The last good one is {tmp_path / 'step-1'}." in run_ranks(1, work)[0][1]


class Spike(TrainerCallback):
    """The run diverges in step 3, and is killed after step 5."""

    def on_step_begin(self, args, state, control, **_):
        if fast_save := registry.unsettled(OPTIONAL):
            fast_save.wait()  # or the next would be skipped
        if state.global_step == 5:
            raise unified_ckpt.JobStateError("killed")

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.lm_head.weight.data[0, 0] = math.inf


@pytest.mark.slow
@pytest.mark.parametrize("fast", [False, True])
def test_trainer_stops_goes_back_or_warns(tmp_path, fast):
    options = {"auto_resume": True} | ({"local_dir": str(tmp_path / "fast")} if fast else {})
    settings = {"max_steps": 8, "save_steps": 100 if fast else 1, "save_total_limit": 1}

    def run(folder, options, **more):
        return fit(tmp_path / folder, "plain", unified_checkpoint_config=options, **settings, **more)

    unbroken = run_ranks(1, run, "unbroken", {})[0]
    run_ranks(1, error_of, run, "run", options, before=lambda trainer: trainer.add_callback(Spike))
    kind, message = run_ranks(1, error_of, run, "run", options)[0]
    assert kind is unified_ckpt.DivergedError and re.search(r"good one is \S+checkpoint-2\.", message)
    if not fast:
        assert names_in(tmp_path / "run") == ["checkpoint-2", "checkpoint-5"]
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        as_today = run_ranks(1, run, "copy", {}, resume=True, stop=6)[0]
        assert list(as_today.samples) == [6] and "the run had diverged" in as_today.warnings[0]
        looked_up = str(tmp_path / "run" / "checkpoint-5")
        assert run_ranks(1, error_of, run, "run", options, resume=looked_up)[0][0] is unified_ckpt.DivergedError
    resumed = run_ranks(1, run, "run", options | {"on_divergence": "go_back"})[0]
    assert_same_run(resumed, unbroken, after=2, tolerance=0)
