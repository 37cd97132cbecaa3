"""`strict`, `load_optimizer_states`, `optimizer_settings` and `rank_state` under Trainer, and the advice on them."""

import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support import models
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, run_ranks
from tests.support.trainers import Samples, assert_same_run, fit, resumed_copy, run_trainer

slow = pytest.mark.slow
RUN = {"max_steps": 6, "warmup_steps": 1}
LAYOUTS = [(1, "plain"), pytest.param((2, "zero2"), marks=slow), pytest.param((2, "fsdp2"), marks=slow)]


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda layout: layout[1])
def saved(request, tmp_path_factory):
    """A run with a checkpoint at step 3: its parent folder, its layout and its record."""
    root, (world, backend) = tmp_path_factory.mktemp("options"), request.param
    return root, request.param, run_trainer(world, root / "run", backend, **RUN)


def resumed(saved, options, **settings):
    root, layout, _ = saved
    return resumed_copy(root, 3, *layout, unified_checkpoint_config=options, **RUN | settings)


def refusal(root, world, backend, **settings):
    checkpoint = str(root / "run" / "checkpoint-3")
    return run_ranks(world, error_of, fit, root / "refused", backend, resume=checkpoint, **RUN | settings)[0]


def weights(state):
    return {name: tensor for name, tensor in state.items() if name.startswith("weight/")}


def test_strict_false_loads_what_fits_as_the_error_advises(saved):
    root, layout, unbroken = saved
    deeper = partial(models.llama, num_hidden_layers=2)
    kind, message = refusal(root, *layout, make_model=deeper)
    assert kind is unified_ckpt.MismatchError and "model.layers.1." in message
    assert 'set "strict" to false in unified_checkpoint_config' in message and "=False" not in message

    record = resumed(saved, {"strict": False}, make_model=deeper)
    start = weights(record.states["start"])
    assert_same_state({name: start[name] for name in weights(unbroken.states[3])}, weights(unbroken.states[3]))
    assert list(record.losses) == [4, 5, 6] and any("model.layers.1." in warning for warning in record.warnings)


def test_with_the_switch_off_the_advice_is_to_switch_it_on(saved):
    root, layout, _ = saved
    _, message = refusal(root, *layout, make_model=partial(models.llama, num_hidden_layers=2), unified_checkpoint=False)
    assert "in unified_checkpoint_config, with unified_checkpoint on" in message


def assert_goes_on_with_a_new_optimizer(record, unbroken):
    assert_same_state(weights(record.states["start"]), weights(unbroken.states[3]))
    moments = [tensor for name, tensor in record.states["start"].items() if name.startswith("exp_avg")]
    assert not any(map(torch.any, moments))
    assert record.samples == {step: unbroken.samples[step] for step in (4, 5, 6)}
    assert record.rates == {step: unbroken.rates[step] for step in (4, 5, 6)}
    assert record.losses[4] == unbroken.losses[4] and record.losses[5] != unbroken.losses[5]


def test_load_optimizer_states_false_keeps_the_step_the_data_and_the_schedule(saved):
    assert_goes_on_with_a_new_optimizer(resumed(saved, {"load_optimizer_states": False}), saved[2])


def test_a_checkpoint_of_only_the_model_resumes_as_the_error_advises(tmp_path):
    unbroken = run_trainer(1, tmp_path / "run", "plain", save_only_model=True, **RUN)
    kind, message = refusal(tmp_path, 1, "plain")
    assert kind is unified_ckpt.MismatchError and 'set "load_optimizer_states" to false in unified_ch' in message
    record = resumed((tmp_path, (1, "plain"), unbroken), {"load_optimizer_states": False})
    assert_goes_on_with_a_new_optimizer(record, unbroken)


def test_another_learning_rate_is_reported_or_taken(saved):
    unbroken, changed = saved[2], {"learning_rate": 6e-3, "weight_decay": 0.2}
    kept = resumed(saved, {}, **changed)
    assert_same_run(kept, unbroken, 3, tolerance=0)
    (warning,) = [warning for warning in kept.warnings if "0.003" in warning]
    assert "0.006" in warning and "0.2" in warning
    assert 'set "optimizer_settings" to "new" in unified_checkpoint_config' in warning

    def decays(trainer):
        return [group["weight_decay"] for group in trainer.optimizer.param_groups]

    new = resumed(saved, {"optimizer_settings": "new"}, after=decays, **changed)
    assert new.rates == pytest.approx({step: 2 * unbroken.rates[step] for step in (4, 5, 6)}, rel=1e-12)
    assert new.extra == [0.2, 0.0]
    assert_same_state(new.states["start"], unbroken.states[3])


class CountsByRank(torch.optim.AdamW):
    """Like Prodigy under ZeRO, it keeps a number that each shard works out for itself."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["estimate"] = group.get("estimate", 0.0) + 1.0 + dist.get_rank()
        return super().step(closure)


@slow
def test_rank_state_first_goes_on_as_the_error_advises(tmp_path):
    own = {"trainer_keywords": {"optimizer_cls_and_kwargs": (CountsByRank, {"lr": 3e-3})}}
    unbroken = run_trainer(2, tmp_path / "run", "zero2", **RUN | own)
    kind, message = refusal(tmp_path, 3, "zero2", **own)
    assert kind is unified_ckpt.MismatchError and "estimate" in message
    assert 'set "rank_state" to "first" in unified_checkpoint_config' in message
    record = resumed((tmp_path, (3, "zero2"), unbroken), {"rank_state": "first"}, **own)
    assert_same_run(record, unbroken, 3)
    assert any("estimate" in warning for warning in record.warnings)


def test_a_resume_warns_when_the_best_checkpoint_is_gone(tmp_path):
    # The loss falls, so the first evaluation stays the best.
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    best |= {"greater_is_better": True, "max_steps": 4, "data": Samples(6), "gradient_accumulation_steps": 2}
    best["trainer_keywords"] = {"eval_dataset": Samples(6)}
    run_trainer(1, tmp_path, "plain", stop=2, **best)
    shutil.rmtree(tmp_path / "checkpoint-1")
    record = run_trainer(1, tmp_path, "plain", resume=True, **best)
    (warning,) = [warning for warning in record.warnings if "best checkpoint" in warning]
    assert str(tmp_path / "checkpoint-1") in warning and "is gone" in warning
    assert_same_state(record.states["end"], record.states[4])
