"""What `enable()` does on a release that it does not know, and what is refused on an old one."""

import inspect
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import accelerate
import deepspeed
import pytest
import torch
import transformers.trainer
from accelerate import Accelerator
from deepspeed.runtime.zero import stage3, stage_1_and_2
from packaging.version import Version
from transformers import Trainer, TrainerState, TrainingArguments

import unified_ckpt
from tests.support import models, split_models
from tests.support.engines import OFFLOAD, Layout, make_engine
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.releases import before
from tests.support.split_jobs import Grid, assert_resumes
from tests.support.trainers import fit, run_trainer

PATCHED = deepspeed.DeepSpeedEngine, Trainer, TrainerState, TrainingArguments, Accelerator, transformers.trainer


def outcomes_after(change, folder, *jobs):
    """Once `change` has made a library into a later release: each job's refusal, or None if it ran."""

    def work(job):
        unified_ckpt.disable()
        change(pytest.MonkeyPatch())
        untouched = [dict(vars(owner)) for owner in PATCHED]
        unified_ckpt.enable()
        try:
            job(folder)
        except unified_ckpt.UnsupportedError as error:
            return str(error)
        finally:
            unified_ckpt.disable()
            assert [vars(owner).keys() for owner in PATCHED] == [names.keys() for names in untouched]
        return None

    return [run_ranks(1, work, job)[0] for job in jobs]


def engine_job(switch):
    return lambda folder: make_engine(Layout(1, 2, config={"unified_checkpoint": switch}))


def trainer_job(backend, switch, **settings):
    def job(folder):
        def forbid_steps(trainer):
            trainer.compute_loss = None

        before = forbid_steps if settings.pop("refused", False) else lambda trainer: None
        fit(folder, backend, unified_checkpoint=switch, max_steps=1, save_strategy="no", before=before, **settings)

    return job


def accelerate_job(switch):
    return lambda folder: Accelerator(cpu=True, unified_checkpoint=switch).prepare(torch.nn.Linear(2, 2))


def test_moved_names_of_deepspeed_refuse_only_its_jobs_with_the_switch_on(tmp_path):
    def change(patch):
        patch.delattr(stage3.DeepSpeedZeroOptimizer_Stage3, "_swappable_optimizer_subgroup")
        source = inspect.getsource(stage_1_and_2).replace("single_partition_of_fp32_groups", "masters")
        (tmp_path / "renamed.py").write_text(source)
        patch.setattr(stage_1_and_2, "__file__", str(tmp_path / "renamed.py"))

    refused = [
        engine_job(True),
        trainer_job("zero2", True, refused=True),
        lambda folder: engine_job(False)(folder).save_unified(folder),
    ]
    served = [engine_job(False), trainer_job("zero2", False), trainer_job("plain", True), accelerate_job(True)]
    outcomes = outcomes_after(change, tmp_path, *refused, *served)
    assert outcomes == [outcomes[0]] * len(refused) + [None] * len(served)
    first, *moved, advice = outcomes[0].splitlines()
    assert "cannot hook into deepspeed" in first and "deepspeed 0.16 to 0.20" in advice
    assert [line.strip() for line in moved] == [
        "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer.single_partition_of_fp32_groups is gone",
        "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3._swappable_optimizer_subgroup is gone",
    ]


def test_moved_names_of_transformers_refuse_only_trainers_with_the_switch_on(tmp_path):
    def change(patch):
        patch.setattr(Trainer, "_save_checkpoint", lambda self, trial, model: None)
        patch.delattr(transformers.trainer, "deepspeed_load_checkpoint")

    by_config = trainer_job("zero2", False, ds_extra={"unified_checkpoint": True}, refused=True)
    refused = [trainer_job("plain", True, refused=True), by_config]
    outcomes = outcomes_after(change, tmp_path, *refused, trainer_job("plain", False), engine_job(True))
    assert outcomes == [outcomes[0], outcomes[0], None, None]
    assert [line.strip() for line in outcomes[0].splitlines()[1:-1]] == [
        "transformers.trainer.Trainer._save_checkpoint takes (trial, model), not (model, trial)",
        "transformers.trainer.deepspeed_load_checkpoint is gone",
    ]


def test_moved_names_of_accelerate_refuse_only_its_jobs_with_the_switch_on(tmp_path):
    def change(patch):
        patch.delattr(accelerate.scheduler, "AcceleratedScheduler")

    refused = [accelerate_job(True), trainer_job("plain", True, refused=True)]
    outcomes = outcomes_after(change, tmp_path, *refused, accelerate_job(False), engine_job(True))
    assert outcomes == [outcomes[0], outcomes[0], None, None]
    assert "accelerate.scheduler.AcceleratedScheduler is gone" in outcomes[0]


def test_a_name_that_old_releases_lack_is_required_of_new_ones(tmp_path):
    def change(patch):
        patch.setattr(deepspeed, "__version__", "0.21.0")
        patch.delattr(stage3.DeepSpeedZeroOptimizer_Stage3, "_sub_group_optimizer", raising=False)

    assert "_sub_group_optimizer is gone" in outcomes_after(change, tmp_path, engine_job(True))[0]


def test_a_module_that_has_moved_is_named(tmp_path):
    def change(patch):
        patch.setitem(sys.modules, "deepspeed.utils.bwc", None)
        patch.delattr(unified_ckpt.adapters, "deepspeed")
        for name in [name for name in sys.modules if name.startswith("unified_ckpt.adapters.deepspeed")]:
            patch.delitem(sys.modules, name)

    assert "deepspeed.utils.bwc" in outcomes_after(change, tmp_path, engine_job(True))[0]


def test_a_failure_while_patching_refuses_the_jobs_with_the_switch_on(tmp_path):
    def change(patch):
        patch.delattr(TrainingArguments, "__post_init__")

    def job(folder):
        assert not hasattr(Trainer._save_checkpoint, "__wrapped__")
        trainer = object.__new__(Trainer)  # stock's constructors cannot do without the method either
        trainer.args = SimpleNamespace(unified_checkpoint=True)
        trainer.train()

    assert "no __post_init__" in outcomes_after(change, tmp_path, job)[0]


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
