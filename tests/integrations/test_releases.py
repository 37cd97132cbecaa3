"""What `enable()` does on a release that it does not know, and what is refused on an old one."""

import inspect
import sys
from contextlib import nullcontext
from pathlib import Path

import accelerate
import deepspeed
import pytest
import torch
import transformers.trainer
from accelerate import Accelerator
from deepspeed.runtime.zero import stage_1_and_2
from packaging.version import Version
from transformers import Trainer, TrainerState, TrainingArguments

import unified_ckpt
from tests.support import models, split_models
from tests.support.engines import OFFLOAD, Layout, make_engine
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.releases import before
from tests.support.split_jobs import Grid, assert_resumes
from tests.support.trainers import run_trainer

PATCHED = deepspeed.DeepSpeedEngine, Trainer, TrainerState, TrainingArguments, Accelerator, transformers.trainer


def refusal_after(change):
    """The message of `enable()` once `change` has made the libraries into a later release."""

    def work():
        unified_ckpt.disable()
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            untouched = [dict(vars(owner)) for owner in PATCHED]
            kind, message = error_of(unified_ckpt.enable)
            assert kind is unified_ckpt.UnsupportedError
            assert [dict(vars(owner)) for owner in PATCHED] == untouched
            assert "unified_checkpoint" not in TrainingArguments.__dataclass_fields__
        unified_ckpt.enable()
        assert hasattr(deepspeed.DeepSpeedEngine, "save_unified")
        return message

    return run_ranks(1, work)[0]


def test_every_seam_that_has_moved_is_named(tmp_path):
    def change(patch):
        patch.delattr(deepspeed.DeepSpeedEngine, "_take_model_step")
        patch.setattr(Trainer, "_save_checkpoint", lambda self, trial, model: None)
        patch.delattr(transformers.trainer, "deepspeed_load_checkpoint")
        patch.delattr(accelerate.scheduler, "AcceleratedScheduler")
        source = inspect.getsource(stage_1_and_2).replace("single_partition_of_fp32_groups", "masters")
        (tmp_path / "renamed.py").write_text(source)
        patch.setattr(stage_1_and_2, "__file__", str(tmp_path / "renamed.py"))

    first, *moved, advice = refusal_after(change).splitlines()
    assert f"transformers {transformers.__version__}" in first and "deepspeed 0.16 to 0.20" in advice
    assert [line.strip() for line in moved] == [
        "deepspeed.runtime.engine.DeepSpeedEngine._take_model_step is gone",
        "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer.single_partition_of_fp32_groups is gone",
        "transformers.trainer.Trainer._save_checkpoint takes (trial, model), not (model, trial)",
        "transformers.trainer.deepspeed_load_checkpoint is gone",
        "accelerate.scheduler.AcceleratedScheduler is gone",
    ]


def test_a_name_that_old_releases_lack_is_required_of_new_ones():
    def change(patch):
        patch.setattr(deepspeed, "__version__", "0.21.0")
        patch.delattr(stage_1_and_2.DeepSpeedZeroOptimizer, "_release_preflattened_grad_buffers", raising=False)

    assert "_release_preflattened_grad_buffers is gone" in refusal_after(change)


def test_a_module_that_has_moved_is_named():
    def change(patch):
        patch.setitem(sys.modules, "deepspeed.utils.bwc", None)
        patch.delattr(unified_ckpt.adapters, "deepspeed")
        for name in [name for name in sys.modules if name.startswith("unified_ckpt.adapters.deepspeed")]:
            patch.delitem(sys.modules, name)

    assert "deepspeed.utils.bwc" in refusal_after(change)


def test_a_failure_while_patching_leaves_nothing_patched():
    assert "no __post_init__" in refusal_after(lambda patch: patch.delattr(TrainingArguments, "__post_init__"))


def test_an_untested_release_gets_one_warning_and_other_libraries_wrappers_are_no_fault():
    def work():
        unified_ckpt.disable()
        stock = Trainer._save_checkpoint
        Trainer._save_checkpoint = lambda self, *args, **kwargs: stock(self, *args, **kwargs)
        accelerate.__version__ = "1.99.0.dev0"
        with logged() as warnings:
            for _ in range(2):
                unified_ckpt.disable()
                unified_ckpt.enable()
        assert hasattr(deepspeed.DeepSpeedEngine, "save_unified")
        return warnings

    (warning,), on_the_second_rank = run_ranks(2, work)
    assert "accelerate 1.99.0, only with 1.10 to" in warning and not on_the_second_rank


def test_the_lowest_tested_releases_are_the_ones_that_may_be_installed():
    from unified_ckpt.integrations.compatibility import TESTED

    root = Path(__file__).parents[2]
    for library, (first, last) in TESTED.items():
        assert f"{library}>={first}" in (root / "setup.cfg").read_text()
        assert f"{first} to {last}" in (root / "docs/releases.md").read_text()


@pytest.mark.skipif(not before(deepspeed="0.19"), reason="later releases have dropped it")
def test_a_one_bit_optimizer_is_refused_at_start_up():
    from deepspeed.runtime.fp16.onebit.adam import OnebitAdam

    def onebit(groups):
        optimizer = object.__new__(OnebitAdam)  # its constructor wants NCCL or MPI
        torch.optim.Optimizer.__init__(optimizer, groups, {"lr": 1e-2})
        return optimizer

    layout = Layout(1, 0, optimizer=onebit, config={"unified_checkpoint": True})
    kind, message = run_ranks(1, error_of, make_engine, layout)[0]
    assert kind is unified_ckpt.UnsupportedError and "OnebitAdam" in message


@pytest.mark.parametrize("release, refused", [("0.17.5", False), ("0.17.6", True), ("0.18.2", True), ("0.18.3", False)])
def test_releases_that_drop_accumulated_gradients_are_refused_at_start_up(release, refused):
    def work():
        from unified_ckpt.adapters.deepspeed import releases

        releases._RELEASE = Version(release)
        config = {"unified_checkpoint": True, "gradient_accumulation_steps": 2}
        for sound in (Layout(1, 1, config=config), Layout(1, 2, zero=OFFLOAD, config=config)):
            make_engine(sound)
        refusal = pytest.raises(unified_ckpt.UnsupportedError, match=r"last micro batch\. Upgrade to 0\.18\.3")
        with refusal if refused else nullcontext():
            make_engine(Layout(1, 2, config=config))

    run_ranks(1, work)


def test_gradients_that_are_divided_twice_are_warned_of(tmp_path):
    def divide_again(trainer):
        trainer.accelerator.gradient_accumulation_steps = 2

    sound = run_trainer(1, tmp_path / "sound", "plain", max_steps=1, max_grad_norm=0)
    twice = run_trainer(1, tmp_path / "twice", "plain", max_steps=1, max_grad_norm=0, before=divide_again)
    key = "exp_avg/lm_head.weight"
    torch.testing.assert_close(twice.states["end"][key] * 2, sound.states["end"][key])
    assert not sound.warnings and "accumulation steps twice" in twice.warnings[0]


@pytest.mark.skipif(before(deepspeed="0.17.6") or not before(deepspeed="0.19.9"), reason="absent or supported")
def test_an_early_muon_is_refused_at_start_up():
    def work():
        muon = {"type": "Muon", "params": {"lr": 1e-2, "torch_adam": True}}
        config = Layout(1, 2, config={"optimizer": muon, "unified_checkpoint": True}).ds_config()
        model = models.llama()
        return error_of(deepspeed.initialize, model=model, model_parameters=list(model.parameters()), config=config)

    kind, message = run_ranks(1, work)[0]
    assert kind is unified_ckpt.UnsupportedError and "Muon. Upgrade to 0.19.9" in message


def test_autotp_with_equal_shares_resumes_also_where_deepspeed_does_not_describe_them(tmp_path):
    assert_resumes(tmp_path, lambda: split_models.llama(intermediate_size=24), Grid(tp=2), [Grid(2)])
