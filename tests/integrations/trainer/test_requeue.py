"""The same command can be run again after any kill, and starts afresh only if no save ever finished."""

import os
import shutil

import pytest
import transformers.trainer_utils
from transformers import TrainerCallback

from tests.manager.launches import killed_before
from tests.support.faults import MANIFEST, MARKER, data_file, flip, restore
from tests.support.ranks import error_of, run_ranks
from tests.support.trainers import assert_same_run, fit, run_trainer
from unified_ckpt import CheckpointNotFoundError, CorruptCheckpointError

RUN = {"max_steps": 5, "save_steps": 2}
AUTO = {"unified_checkpoint_config": {"auto_resume": True}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_trainer(1, tmp_path_factory.mktemp("unbroken"), "plain", **RUN)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """By the step whose save was killed, with its copies in place and no manifest."""

    def work(folder, step):
        with killed_before("replace", f"checkpoint-{step}/{MANIFEST}"):
            fit(folder, "plain", **RUN)

    folders = {step: tmp_path_factory.mktemp("killed") for step in (2, 4)}
    for step, folder in folders.items():
        assert run_ranks(1, work, folder, step, may_die=True) == [None]
    return folders


@pytest.mark.slow
@pytest.mark.parametrize("how", ["auto_resume", "get_last_checkpoint", "the highest folder"])
@pytest.mark.parametrize("step", [2, 4])
def test_after_a_kill_in_mid_save(unbroken, killed, tmp_path, step, how):
    restore(killed[step], tmp_path)
    settings = AUTO
    if how == "get_last_checkpoint":
        settings = {"resume": transformers.trainer_utils.get_last_checkpoint(str(tmp_path))}
        assert settings["resume"] == (None if step == 2 else str(tmp_path / "checkpoint-2"))
    elif how == "the highest folder":
        settings = {"resume": str(tmp_path / f"checkpoint-{step}")}
    resumed = run_trainer(1, tmp_path, "plain", **RUN | settings)
    assert list(resumed.samples) == list(range(step - 1, 6))
    if step == 4:
        assert_same_run(resumed, unbroken, 2)
    assert len(list(tmp_path.glob("*/unified-*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("step, given", [(2, True), (4, False)])
def test_auto_resume_decides_where_the_script_gives_no_path(killed, tmp_path, step, given):
    restore(killed[step], tmp_path)
    resumed = run_trainer(1, tmp_path, "plain", resume=given, **RUN | AUTO)
    assert list(resumed.samples) == list(range(step - 1, 6))


@pytest.mark.slow
def test_with_remote_dir_a_kill_does_not_trap_a_script_that_looks_in_output_dir(unbroken, tmp_path):
    out, settings = tmp_path / "out", RUN | {"unified_checkpoint_config": {"remote_dir": str(tmp_path / "remote")}}

    def work():
        with killed_before("replace", f"checkpoint-4/{MANIFEST}"):
            fit(out, "plain", **settings)

    assert run_ranks(1, work, may_die=True) == [None]
    last = transformers.trainer_utils.get_last_checkpoint(str(out))
    assert last == str(out / "checkpoint-4")
    assert_same_run(run_trainer(1, out, "plain", resume=last, **settings), unbroken, 2)

    assert transformers.trainer_utils.get_last_checkpoint(str(out)) is None
    afresh = run_trainer(1, out, "plain", stop=1, **settings)
    assert any("starts afresh" in warning and "auto_resume" in warning for warning in afresh.warnings)


def test_any_other_path_raises(killed, tmp_path):
    restore(killed[4], tmp_path / "run")
    (tmp_path / "run" / "checkpoint-3").mkdir()

    def work():
        paths = {"elsewhere": "checkpoint-4", "run": "checkpoint-3"}
        errors = [
            error_of(fit, tmp_path / out, "zero1", resume=str(tmp_path / "run" / name), **RUN)
            for out, name in paths.items()
        ]
        return [kind for kind, _ in errors]

    assert run_ranks(1, work) == [[CorruptCheckpointError, CheckpointNotFoundError]]


@pytest.mark.parametrize("harm", ["damaged", "deleted", "no manifest and no marker"])
def test_auto_resume_does_not_start_afresh_once_a_save_has_finished(killed, tmp_path, harm):
    restore(killed[4], tmp_path)
    if harm == "damaged":
        flip(data_file(tmp_path / "checkpoint-2", 0))
    elif harm == "deleted":
        shutil.rmtree(tmp_path / "checkpoint-2")
    else:
        os.unlink(tmp_path / MARKER)
        os.unlink(tmp_path / "checkpoint-2" / MANIFEST)
    assert run_ranks(1, error_of, fit, tmp_path, "plain", **RUN | AUTO)[0][0] is CorruptCheckpointError


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_a_final_model_that_zero3_saved_as_a_checkpoint_is_no_save_of_the_run(tmp_path, strategy):
    def work():
        os.environ["UNIFIED_CHECKPOINT"] = "1"
        fit(tmp_path, "zero3", max_steps=1, save_strategy=strategy, after=lambda trainer: trainer.save_model())

    run_ranks(1, work)
    assert (tmp_path / MARKER).exists() and (tmp_path / "global_step1" / MANIFEST).exists()
    if strategy == "no":
        assert transformers.trainer_utils.get_last_checkpoint(str(tmp_path)) is None
    else:
        shutil.rmtree(tmp_path / "checkpoint-1")
        assert error_of(transformers.trainer_utils.get_last_checkpoint, str(tmp_path))[0] is CorruptCheckpointError


@pytest.mark.slow
def test_with_remote_dir_a_kill_in_a_callback_does_not_trap_the_script(unbroken, tmp_path):
    class Dies(TrainerCallback):
        def on_save(self, args, state, control, **_):
            os._exit(1)

    out, settings = tmp_path / "out", RUN | {"unified_checkpoint_config": {"remote_dir": str(tmp_path / "remote")}}
    run_ranks(1, fit, out, "plain", trainer_keywords={"callbacks": [Dies()]}, may_die=True, **settings)
    last = transformers.trainer_utils.get_last_checkpoint(str(out))
    assert {"model.safetensors", "trainer_state.json", "rng_state.pth"} <= set(os.listdir(last))
    assert_same_run(run_trainer(1, out, "plain", resume=last, **settings), unbroken, 2)


@pytest.mark.slow
def test_a_checkpoint_that_was_copied_to_the_top_does_not_hide_the_later_ones(unbroken, tmp_path):
    run_trainer(1, tmp_path, "plain", stop=4, **RUN)
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path, dirs_exist_ok=True)
    assert transformers.trainer_utils.get_last_checkpoint(str(tmp_path)) == str(tmp_path / "checkpoint-4")
    assert_same_run(run_trainer(1, tmp_path, "plain", resume=True, save_total_limit=1, **RUN), unbroken, 4)
    assert_same_run(as_a_path := run_trainer(1, tmp_path, "plain", resume=str(tmp_path), **RUN), unbroken, 2)
    assert str(tmp_path / "checkpoint-5") in as_a_path.warnings[0]
