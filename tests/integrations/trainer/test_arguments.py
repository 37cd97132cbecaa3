"""The two keys on TrainingArguments, however they are given."""

import dataclasses
import inspect
import json
import pickle
import subprocess
import sys

import pytest
from deepspeed import DeepSpeedEngine
from transformers import HfArgumentParser, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import unified_ckpt
from tests.support import models
from tests.support.ranks import run_ranks
from unified_ckpt.integrations.trainer import batches


def in_a_rank(test):
    """Arguments set up process-wide state, so each test gets a process of its own."""

    def wrapper(tmp_path):
        run_ranks(1, test, tmp_path)

    wrapper.__name__ = test.__name__
    return wrapper


def on(args):
    return (args.unified_checkpoint, args.unified_checkpoint_config) == (True, {"timeout": 60})


@in_a_rank
def test_as_a_keyword_in_subclasses_made_before_and_after_enable(tmp_path):
    unified_ckpt.disable()
    assert not hasattr(DeepSpeedEngine, "save_unified") and not hasattr(Trainer._save_checkpoint, "__wrapped__")
    with pytest.raises(TypeError):
        TrainingArguments(tmp_path, unified_checkpoint=True)

    @dataclasses.dataclass
    class Before(TrainingArguments):
        mine: int = 1

    class ByHand(Before):
        def __init__(self, *args, **keywords):
            super().__init__(*args, mine=2, **keywords)

    unified_ckpt.enable()
    unified_ckpt.enable()

    @dataclasses.dataclass
    class After(Seq2SeqTrainingArguments):
        mine: int = 1

    unified_ckpt.disable()
    unified_ckpt.enable()
    for cls in (TrainingArguments, Seq2SeqTrainingArguments, Before, ByHand, After):
        args = cls(str(tmp_path), use_cpu=True, unified_checkpoint="yes", unified_checkpoint_config='{"timeout": 60}')
        assert on(args) and args.to_dict()["unified_checkpoint"] is True
        assert cls is ByHand or "unified_checkpoint" in inspect.signature(cls).parameters
        assert cls(str(tmp_path), use_cpu=True).unified_checkpoint is False
    args = TrainingArguments(
        str(tmp_path), use_cpu=True, unified_checkpoint=True, unified_checkpoint_config={"timeout": 60}
    )
    assert on(dataclasses.replace(args, seed=1)) and on(pickle.loads(pickle.dumps(args)))


@in_a_rank
def test_from_yaml_json_and_the_command_line(tmp_path):
    parser = HfArgumentParser(Seq2SeqTrainingArguments)
    values = {"output_dir": str(tmp_path), "use_cpu": True, "unified_checkpoint": "true"}
    (tmp_path / "run.json").write_text(json.dumps(values | {"unified_checkpoint_config": {"timeout": 60}}))
    (tmp_path / "run.yaml").write_text(
        "use_cpu: yes\nunified_checkpoint: yes\nunified_checkpoint_config:\n  timeout: 60\n"
    )
    assert on(*parser.parse_json_file(tmp_path / "run.json")) and on(*parser.parse_yaml_file(tmp_path / "run.yaml"))
    for flag in (["--unified_checkpoint"], ["--unified_checkpoint", "True"], ["--unified-checkpoint=yes"]):
        words = [*flag, "--use_cpu", "--unified_checkpoint_config", '{"timeout": 60}']
        assert on(*parser.parse_args_into_dataclasses(words))


@in_a_rank
def test_a_bad_value_names_its_key(tmp_path):
    for keywords, words in [
        ({"unified_checkpoint": "maybe"}, "'maybe' for 'unified_checkpoint'"),
        ({"unified_checkpoint_config": {"global_bach": "new"}}, "nearest valid one is 'global_batch'"),
        ({"unified_checkpoint_config": "gather_optimizer"}, "'unified_checkpoint_config' is not JSON"),
        ({"unified_checkpoint_config": ["gather_optimizer"]}, "expected a dict"),
    ]:
        with pytest.raises(unified_ckpt.OptionError, match=words):
            TrainingArguments(str(tmp_path), use_cpu=True, **keywords)


def test_importing_the_package_patches_and_imports_nothing():
    script = "import sys, unified_ckpt; print({'torch', 'deepspeed', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"set()"


@in_a_rank
def test_a_batch_that_several_devices_share_unevenly_is_counted_whole(tmp_path):
    args = TrainingArguments(str(tmp_path), use_cpu=True, gradient_accumulation_steps=2)
    trainer = Trainer(models.llama(), args)
    args._n_gpu = 8  # as under DataParallel
    for lowered in (64, 43, 5):
        trainer._train_batch_size = lowered
        batch = batches.current(trainer)
        with batches.applied(trainer, batch):
            assert (batch.total, trainer._train_batch_size) == (2 * lowered, lowered)
