"""The files in `checkpoint-N` that a subclass or a callback writes are its own."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import MLflowCallback

import unified_ckpt
from tests.support import models
from tests.support.faults import MANIFEST, files_under, flip
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, run_ranks
from tests.support.trainers import Samples, arguments, assert_same_run, fit, resumed_copy, run_trainer
from unified_ckpt import CorruptCheckpointError
from unified_ckpt.integrations.trainer.subclasses import reader_of_the_folder

slow = pytest.mark.slow
RUN = {"max_steps": 4, "save_steps": 2}


class WithOwnFiles(Trainer):
    """Like sentence-transformers, it reads the live model. Like ms-swift, it looks beside the folder."""

    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            weights = {name: param.detach().clone() for name, param in self.model.named_parameters()}
            Path(output_dir, "modules").mkdir(parents=True, exist_ok=True)
            save_file(weights, Path(output_dir, "modules", "model.safetensors"))
            Path(output_dir, "run.txt").write_text(Path(output_dir).parent.name)

    def _load_best_model(self):
        self.model.load_state_dict(load_file(Path(self.state.best_model_checkpoint, "modules", "model.safetensors")))


class SplitsTheHead(TrainerCallback):
    """As LLaMA-Factory does for a reward model."""

    def on_save(self, args, state, control, **_):
        if args.should_save:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
            os.remove(folder / "model.safetensors")
            os.remove(folder / "generation_config.json")
            save_file({"head": weights.pop("lm_head.weight")}, folder / "head.safetensors")
            save_file(weights, folder / "model.safetensors")


def assert_holds(file, state):
    weights = load_file(file)
    assert weights and all(torch.equal(tensor, state[f"live/{name}"]) for name, tensor in weights.items())


@pytest.mark.parametrize("backend", ["zero3", pytest.param("zero2", marks=slow), pytest.param("ddp", marks=slow)])
def test_a_subclass_saves_real_weights_into_the_real_folder(tmp_path, backend):
    unbroken = run_trainer(2, tmp_path / "run", backend, trainer_class=WithOwnFiles, **RUN)
    folder = tmp_path / "run" / "checkpoint-2"
    assert_holds(folder / "modules" / "model.safetensors", unbroken.states[2])
    assert (folder / "run.txt").read_text() == "run" and not (folder / "model.safetensors").exists()
    assert_same_run(resumed_copy(tmp_path, 2, 1, "plain", trainer_class=WithOwnFiles, **RUN), unbroken, 2)
    unified_ckpt.open(folder).verify()
    flip(folder / "modules" / "model.safetensors")
    assert error_of(unified_ckpt.open(folder).verify)[0] is CorruptCheckpointError


@slow
@pytest.mark.parametrize("backend", ["zero3", "fsdp2"])
def test_a_subclass_that_only_adds_to_stock_gets_a_model_that_opens(tmp_path, backend):
    class Adding(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)

    record = run_trainer(2, tmp_path, backend, trainer_class=Adding, **RUN)
    assert_holds(tmp_path / "checkpoint-4" / "model.safetensors", record.states[4])
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4").config.vocab_size == 53


def test_saving_over_a_folder_keeps_the_owners_unchanged_files_and_its_best_model_loads(tmp_path):
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "trainer_keywords": {"eval_dataset": Samples(6)}}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best["after"] = lambda trainer: trainer.state.best_model_checkpoint
    for _ in range(2):
        record = run_trainer(1, tmp_path, "plain", trainer_class=WithOwnFiles, **RUN | evaluation | best)
    unified_ckpt.open(tmp_path / "checkpoint-2").verify()
    assert_holds(Path(record.extra, "modules", "model.safetensors"), record.states["end"])


@pytest.mark.parametrize("options", [{"async_save": True}, pytest.param({}, marks=slow)], ids=str)
def test_a_callback_rewrites_the_model_file(tmp_path, options):
    settings = RUN | {"unified_checkpoint_config": options, "trainer_keywords": {"callbacks": [SplitsTheHead()]}}
    unbroken = run_trainer(2, tmp_path / "run", "zero3", **settings)
    assert sum("SplitsTheHead.on_save" in warning for warning in unbroken.warnings) == len(options)
    folder = tmp_path / "run" / "checkpoint-2"
    unified_ckpt.open(folder).verify()
    assert_same_state(resumed_copy(tmp_path, 2, 1, "plain", **RUN).states["start"], unbroken.states[2])
    flip(folder / "head.safetensors")
    assert "head.safetensors" in error_of(unified_ckpt.open(folder).verify)[1]


@pytest.mark.parametrize("subclass", [True, pytest.param(False, marks=slow)])
def test_with_remote_dir_callbacks_find_the_files_and_their_changes_are_uploaded(tmp_path, subclass):
    class Adding(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)

    class ReadsTheState(TrainerCallback):
        def on_save(self, args, state, control, **_):
            file = Path(args.output_dir, f"checkpoint-{state.global_step}", "trainer_state.json")
            assert json.loads(file.read_text())["global_step"] == state.global_step

    options = {"remote_dir": str(tmp_path / "remote"), "async_save": not subclass}
    remote = {"unified_checkpoint_config": options, "trainer_class": Adding if subclass else Trainer}
    callbacks = {"callbacks": [SplitsTheHead(), ReadsTheState()]}
    record = run_trainer(1, tmp_path / "out", "plain", trainer_keywords=callbacks, **RUN | remote)
    folder = tmp_path / "remote" / "checkpoint-4"
    unified_ckpt.open(folder).verify()
    assert_holds(folder / "model.safetensors", record.states[4])
    assert {MANIFEST, "head.safetensors"} <= set(os.listdir(folder)) and not files_under(tmp_path / "out")
    assert not (folder / "generation_config.json").exists()


@slow
def test_with_remote_dir_a_callback_on_one_rank_gets_fresh_files_and_nothing_else_is_deleted(tmp_path):
    def on_first_rank(trainer):
        if trainer.is_world_process_zero():
            trainer.add_callback(SplitsTheHead())

    earlier = tmp_path / "out" / "checkpoint-4"
    earlier.mkdir(parents=True)
    (earlier / "model.safetensors").write_text("of an earlier run")
    (earlier / "notes.txt").write_text("mine")
    settings = {"unified_checkpoint_config": {"remote_dir": str(tmp_path / "remote")}, "before": on_first_rank}
    record = run_trainer(2, tmp_path / "out", "ddp", **RUN | settings)
    folder = tmp_path / "remote" / "checkpoint-4"
    unified_ckpt.open(folder).verify()
    assert_holds(folder / "model.safetensors", record.states[4])
    assert (folder / "head.safetensors").exists() and not (folder / "notes.txt").exists()
    assert sorted(path.name for path in (tmp_path / "out").rglob("*")) == ["checkpoint-4", "notes.txt"]


@slow
def test_a_remote_dir_that_is_output_dir_keeps_its_checkpoints(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "mount").symlink_to(tmp_path / "out")
    settings = {"unified_checkpoint_config": {"remote_dir": str(tmp_path / "mount")}, "trainer_class": WithOwnFiles}
    record = run_trainer(1, tmp_path / "out", "plain", **RUN | settings)
    unified_ckpt.open(tmp_path / "out" / "checkpoint-4").verify()
    assert_holds(tmp_path / "out" / "checkpoint-4" / "modules" / "model.safetensors", record.states[4])


@slow
def test_with_remote_dir_a_subclass_finds_its_own_state_again(tmp_path):
    class WithOwnState(Trainer):
        found = None

        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            if self.args.should_save:
                Path(output_dir, "own.txt").write_text(str(self.state.global_step))

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            if checkpoint and Path(checkpoint, "own.txt").exists():
                self.found = Path(checkpoint, "own.txt").read_text()

    options = {"remote_dir": str(tmp_path / "remote"), "async_save": True}
    settings = RUN | {"unified_checkpoint_config": options, "trainer_class": WithOwnState}

    def on_two_nodes():
        return fit(tmp_path / ["out", "other node"][torch.distributed.get_rank()], "ddp", stop=2, **settings).extra

    run_ranks(2, on_two_nodes)
    assert not os.listdir(tmp_path / "other node")
    resumed = run_trainer(1, tmp_path / "out", "plain", resume=True, after=lambda trainer: trainer.found, **settings)
    assert resumed.extra == "2" and not os.listdir(tmp_path / "out")


@slow
def test_a_subclass_is_told_where_it_does_not_get_what_stock_gives_it(tmp_path):
    class SkipsTheOptimizer(WithOwnFiles):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    settings = RUN | {"unified_checkpoint_config": {"save_model_weights": False}}
    assert not run_trainer(1, tmp_path, "plain", stop=2, **settings).warnings
    skipped, no_weights = run_trainer(
        1, tmp_path, "plain", resume=True, trainer_class=SkipsTheOptimizer, **settings
    ).warnings
    assert "load_optimizer_states" in skipped and "save_model_weights" in no_weights


@pytest.mark.parametrize("uploads", [False, True])
def test_only_a_tracker_that_uploads_checkpoints_causes_a_wait(tmp_path, uploads):
    def reader(trainer):
        tracker = object.__new__(MLflowCallback)  # its constructor needs the library
        tracker._log_artifacts, tracker._auto_end_run = uploads, False
        trainer.callback_handler.callbacks = [tracker]
        return reader_of_the_folder(trainer)

    record = run_trainer(1, tmp_path, "plain", max_steps=1, after=reader)
    assert record.extra == ("MLflowCallback.on_save" if uploads else None)


@pytest.mark.parametrize("world, backend", [(1, "plain"), pytest.param(2, "ddp", marks=slow)])
def test_stock_trainer_cannot_resume_in_silence(tmp_path, world, backend):
    def stock():
        unified_ckpt.disable()
        arguments = TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], disable_tqdm=True, **RUN)
        with pytest.raises(ValueError, match="UNIFIED_CHECKPOINT=1") as raised:
            Trainer(models.llama(), arguments, train_dataset=Samples()).train(resume_from_checkpoint=True)
        (tmp_path / f"error of rank {os.environ['RANK']}").write_text(raised.typename)
        os._exit(1)  # as a job would, or the other ranks wait for this one in their first step

    run_ranks(world, fit, tmp_path, backend, stop=2, **RUN)
    run_ranks(world, stock, may_die=True)
    assert (tmp_path / "error of rank 0").read_text() == "ValueError"


@slow
@pytest.mark.parametrize("world, backend, unified", [(1, "plain", False), (2, "ddp", True), (2, "fsdp2", True)])
def test_a_subclass_has_the_weights_once_it_has_loaded_them(tmp_path, world, backend, unified):
    class CopiesTheHead(Trainer):
        def _load_from_checkpoint(self, *args):
            super()._load_from_checkpoint(*args)
            head = self.model.lm_head.weight.detach()
            self.head = head.full_tensor() if backend == "fsdp2" else head.clone()

    unbroken = run_trainer(world, tmp_path / "run", backend, unified_checkpoint=unified, **RUN)
    settings = {"trainer_class": CopiesTheHead, "after": lambda trainer: trainer.head}
    resumed = resumed_copy(tmp_path, 2, world, backend, **RUN | settings)
    assert torch.equal(resumed.extra, unbroken.states[2]["live/lm_head.weight"])
    assert_same_run(resumed, unbroken, 2, tolerance=0)


@slow
def test_a_subclass_with_a_loop_of_its_own_starts_from_the_saved_weights(tmp_path):
    class OwnLoop(Trainer):
        def _inner_training_loop(self, **_):
            return self.model.lm_head.weight.detach()

    def work():
        trainer = OwnLoop(models.build(models.llama, 2), arguments(tmp_path, "plain", **RUN), train_dataset=Samples())
        return trainer.train(resume_from_checkpoint=True)

    saved = run_trainer(1, tmp_path, "plain", stop=2, **RUN).states[2]
    assert torch.equal(run_ranks(1, work)[0], saved["live/lm_head.weight"])


@slow
def test_a_file_that_a_later_rank_writes_in_on_save_is_listed_whole(tmp_path):
    class WritesLate(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if rank := torch.distributed.get_rank():
                time.sleep(0.3)
            Path(args.output_dir, f"checkpoint-{state.global_step}", f"loader_{rank}.bin").write_bytes(bytes(100))

    def last(trainer):
        trainer.add_callback(WritesLate())

    run_trainer(2, tmp_path, "ddp", max_steps=1, before=last)
    unified_ckpt.open(tmp_path / "checkpoint-1").verify()
    flip(tmp_path / "checkpoint-1" / "loader_1.bin")
    assert "loader_1.bin" in error_of(unified_ckpt.open(tmp_path / "checkpoint-1").verify)[1]


@slow
def test_an_edited_model_file_is_warned_of_and_a_touched_one_is_not(tmp_path):
    unbroken = run_trainer(1, tmp_path, "plain", **RUN)
    file = tmp_path / "checkpoint-2" / "model.safetensors"
    file.touch()
    assert not run_trainer(1, tmp_path, "plain", resume=str(file.parent), **RUN).warnings
    flip(file)
    resumed = run_trainer(1, tmp_path, "plain", resume=str(file.parent), **RUN)
    assert [str(file) in warning for warning in resumed.warnings] == [True]
    assert_same_run(resumed, unbroken, 2, tolerance=0)


@slow
def test_a_quantized_layer_without_adapters_is_saved_by_its_owner_alone(tmp_path):
    def with_a_quantized_head():
        model = models.llama()
        head = model.lm_head.weight.requires_grad_(False)
        head.copy_(torch.arange(head.numel()).view_as(head).sin())
        head.quant_state = "as bitsandbytes marks it"
        return model

    settings = RUN | {"make_model": with_a_quantized_head}
    unbroken = run_trainer(1, tmp_path / "run", "plain", **settings)
    assert "lm_head.weight" in load_file(tmp_path / "run" / "checkpoint-2" / "model.safetensors")
    assert_same_run(resumed_copy(tmp_path, 2, 1, "plain", **settings), unbroken, 2, tolerance=0)


@slow
def test_a_subclass_may_add_a_parameter_after_it_has_loaded_the_weights(tmp_path):
    class AddsAScale(Trainer):
        def _load_rng_state(self, checkpoint):
            super()._load_rng_state(checkpoint)

        def create_optimizer(self, *args):
            self.model.scale = torch.nn.Parameter(torch.rand(1))
            return super().create_optimizer(*args)

    unbroken = run_trainer(1, tmp_path / "run", "plain", trainer_class=AddsAScale, **RUN)
    resumed = resumed_copy(tmp_path, 2, 1, "plain", trainer_class=AddsAScale, **RUN)
    assert_same_state(resumed.states["end"], unbroken.states["end"])
    assert not resumed.warnings
