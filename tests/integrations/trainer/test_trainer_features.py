"""The rest of Trainer keeps working, and `checkpoint-N` is a normal model folder."""

import os
import shutil
import signal
import time

import huggingface_hub.constants
import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, Trainer, TrainerCallback

import unified_ckpt
from tests.support import models
from tests.support.faults import MARKER, files_under
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, run_ranks
from tests.support.releases import require
from tests.support.trainers import Samples, assert_same_run, fit, resumed_copy, run_trainer, saved_state


def folders(path):
    return sorted(child.name for child in path.iterdir() if child.name.startswith("checkpoint"))


def assert_holds(model, state):
    for name, param in model.named_parameters():
        assert torch.equal(param, state[f"live/{name}"]), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_model, backend, settings",
    [(models.mixtral, "zero3", {}), (models.gpt2, "fsdp2", {}), (models.llama, "zero2", {"bf16": True})],
)
def test_from_pretrained_opens_a_checkpoint(tmp_path, make_model, backend, settings):
    record = run_trainer(2, tmp_path, backend, make_model=make_model, stop=3, **settings)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3", output_loading_info=True)
    assert not any(report.values())
    assert_holds(model, record.states[3])
    # The names and values are those that stock Transformers would have written.
    model.save_pretrained(tmp_path / "stock")
    ours, stock = (load_file(tmp_path / name / "model.safetensors") for name in ("checkpoint-3", "stock"))
    assert ours.keys() == stock.keys() and all(torch.equal(ours[name], stock[name]) for name in stock)
    unified_ckpt.open(tmp_path).verify()


@pytest.mark.slow
def test_lora_under_zero3_saves_a_whole_adapter_and_no_base(tmp_path):
    settings = {"make_model": lambda: models.lora(base_seed=5), "max_steps": 6}
    unbroken = run_trainer(2, tmp_path / "run", "zero3", **settings)
    folder = tmp_path / "run" / "checkpoint-3"
    assert_holds(PeftModel.from_pretrained(models.build(models.llama, 5), folder), unbroken.states[3])
    assert all(".lora_" in name for name in unified_ckpt.open(folder).weights)
    assert not (folder / "model.safetensors").exists()
    assert_same_run(resumed_copy(tmp_path, 3, 3, "zero2", **settings), unbroken, after=3)

    def with_another_adapter():
        return get_peft_model(models.llama(), LoraConfig(r=3, target_modules=["q_proj", "down_proj", "v_proj"]))

    for kind, message in run_ranks(
        2, error_of, fit, tmp_path / "run", "zero3", resume=True, make_model=with_another_adapter
    ):
        assert (
            kind is unified_ckpt.MismatchError and "v_proj.lora_A.default.weight: in the model, not in the" in message
        )


def test_the_model_copy_can_be_skipped_and_the_optimizer_file_added(tmp_path):
    options = {"save_model_weights": False, "gather_optimizer": True}
    record = run_trainer(2, tmp_path, "zero2", stop=3, unified_checkpoint_config=options)
    assert not (tmp_path / "checkpoint-3" / "model.safetensors").exists()
    state = torch.load(tmp_path / "checkpoint-3" / "optimizer.pt", weights_only=True)["state"]
    assert torch.equal(state["lm_head.weight"]["exp_avg"], record.states[3]["exp_avg/lm_head.weight"])
    for path in (tmp_path, tmp_path / "checkpoint-3", tmp_path / "checkpoint-3" / "global_step3"):
        assert torch.equal(unified_ckpt.open(path).weights["lm_head.weight"], record.states[3]["weight/lm_head.weight"])


def test_with_the_flag_off_trainer_saves_as_it_always_did_and_still_reads_ours(tmp_path):
    unbroken = run_trainer(2, tmp_path / "run", "zero2", max_steps=7)
    settings = {"unified_checkpoint": False, "max_steps": 7}
    assert_same_run(resumed_copy(tmp_path, 3, 2, "zero2", **settings), unbroken, after=3, tolerance=0)
    names = {path.name for path in (tmp_path / "resumed" / "checkpoint-6").iterdir()}
    assert {
        "global_step6",
        "latest",
        "rng_state_1.pth",
        "scheduler.pt",
    } <= names and "unified_manifest.json" not in names
    shutil.rmtree(tmp_path / "resumed" / "checkpoint-7")
    require("Stock Trainer's exact resume in a later epoch", transformers="5")
    assert_same_run(
        run_trainer(2, tmp_path / "resumed", "zero2", resume=True, **settings), unbroken, after=6, tolerance=0
    )


def best_at(step):
    class Scored(Trainer):
        def evaluate(self, *_, **__):
            metrics = {"eval_loss": abs(self.state.global_step - step) + 1.0}
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    return Scored


BEST = {"trainer_class": best_at(4), "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
BEST |= {"save_steps": 2, "max_steps": 8}


@pytest.mark.slow
@pytest.mark.parametrize("backend, only_model", [("zero3", False), ("zero3", True), ("fsdp2", True), ("ddp", False)])
def test_the_best_weights_are_live_at_the_end(tmp_path, backend, only_model):
    keywords = {"eval_dataset": Samples(4)}
    record = run_trainer(
        2, tmp_path, backend, save_only_model=only_model, save_total_limit=1, trainer_keywords=keywords, **BEST
    )
    assert_same_state(record.states["end"], record.states[4], skip=["exp_avg", "step"])
    assert folders(tmp_path) == ["checkpoint-4"]
    assert bool(unified_ckpt.open(tmp_path).optimizer_state) != only_model
    if only_model:
        kind, message = run_ranks(1, error_of, fit, tmp_path, resume=True)[0]
        assert kind is unified_ckpt.MismatchError and "save_only_model" in message


def test_stateful_callbacks_and_the_best_checkpoint_survive_a_move(tmp_path):
    def settings():
        keywords = {"eval_dataset": Samples(4), "callbacks": [EarlyStoppingCallback(2)]}
        return BEST | {"max_steps": 20, "restore_callback_states_from_checkpoint": True, "trainer_keywords": keywords}

    first = run_trainer(2, tmp_path / "run", stop=6, **settings())
    (tmp_path / "run").rename(tmp_path / "moved")
    resumed = run_trainer(1, tmp_path / "moved", resume=True, **settings())
    assert max(resumed.losses) == 8
    assert_same_state(resumed.states["end"], first.states[4], skip=["exp_avg", "step"])


def test_resume_takes_the_newest_whole_checkpoint_and_rotation_counts_only_those(tmp_path):
    folder = tmp_path / "run [1]"
    unbroken = run_trainer(2, folder, save_total_limit=3, save_steps=2)
    assert folders(folder) == ["checkpoint-10", "checkpoint-6", "checkpoint-8"]
    (folder / "checkpoint-10" / "unified_manifest.json").unlink()
    data = next((folder / "checkpoint-8").glob("*/rank-00001.safetensors"))
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 1
    data.write_bytes(content)
    (folder / "checkpoint-6" / "trainer_state.json").write_text('{"global_step": 1}')

    for kind, message in run_ranks(2, error_of, fit, folder, resume=str(folder / "checkpoint-8")):
        assert kind is unified_ckpt.CorruptCheckpointError and str(data) in message
    resumed = run_trainer(3, folder, resume=True, save_total_limit=1, save_steps=2, stop=7)
    assert resumed.samples == {7: unbroken.samples[7]}
    for cause in ("checkpoint-10", str(data), "trainer_state.json has changed"):
        assert any(cause in warning for warning in resumed.warnings[:-1]), cause
    # A manifest that is not seen proves nothing, so that data stays.
    assert folders(folder) == ["checkpoint-10", "checkpoint-7"] and "unified-ckpt clean" in resumed.warnings[-1]


def test_resuming_from_nothing_is_an_error(tmp_path):
    for resume in (True, str(tmp_path / "checkpoint-5")):
        assert run_ranks(1, error_of, fit, tmp_path, resume=resume)[0][0] is unified_ckpt.CheckpointNotFoundError


@pytest.mark.slow
def test_sigterm_on_one_rank_saves_at_the_next_step_boundary(tmp_path):
    class Signal(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 3 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                while not managers[0].is_checkpoint_requested:
                    time.sleep(0.01)

    def hurry(trainer):
        managers.extend(c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
        managers[0].kill_wait = 0
        trainer.add_callback(Signal())

    managers = []
    unbroken = run_trainer(2, tmp_path / "whole", "zero2", save_steps=100)
    best = BEST | {"save_steps": 3, "eval_steps": 3, "max_steps": -1, "trainer_keywords": {"eval_dataset": Samples(4)}}
    best["trainer_class"] = best_at(3)
    run_trainer(2, tmp_path / "run", "zero2", enable_jit_checkpoint=True, before=hurry, save_total_limit=1, **best)
    assert folders(tmp_path / "run") == ["checkpoint-3", "checkpoint-4"]
    assert saved_state(tmp_path / "run" / "checkpoint-4")["global_step"] == 4
    assert unified_ckpt.open(tmp_path / "run").optimizer_state["lm_head.weight"]["step"] == 4
    assert_same_run(resumed_copy(tmp_path, 4, 2, "zero2", **best), unbroken, after=4, tolerance=0)


def test_the_grad_scaler_returns(tmp_path):
    def with_scaler(trainer):
        # Accelerate makes none on a CPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        trainer.accelerator.native_amp = False

    settings = {"before": with_scaler, "after": lambda t: t.accelerator.scaler.state_dict(), "max_grad_norm": 0}
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    resumed = resumed_copy(tmp_path, 3, 1, "ddp", **settings)
    assert resumed.extra == unbroken.extra and resumed.extra["scale"] == 4.0 * 2**5


def test_push_to_hub_finds_its_files(tmp_path):
    def capture_uploads(trainer):
        class Hub:
            def upload_folder(self, folder_path, **_):
                uploads.append(sorted(os.listdir(folder_path)))

        # Releases differ in which of the two they call. One that calls a third must fail without sending anything.
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        transformers.trainer.hf_api, transformers.trainer.upload_folder = Hub, Hub().upload_folder
        trainer.args.push_to_hub, trainer.hub_model_id, trainer.push_in_progress = True, "nobody/nothing", None
        trainer._finish_current_push = lambda: None

    uploads = []
    record = run_trainer(2, tmp_path, "zero3", stop=3, before=capture_uploads, after=lambda trainer: uploads)
    assert {"config.json", "generation_config.json", "model.safetensors", "training_args.bin"} <= set(record.extra[0])
    assert_holds(AutoModelForCausalLM.from_pretrained(tmp_path), record.states[3])


def test_the_last_checkpoint_on_the_hub_holds_one_save(tmp_path):
    class Repository(huggingface_hub.HfApi):
        """The real client, down to the commit that it would send."""

        def list_repo_files(self, *_, **__):
            return list(files)

        def create_commit(self, *_, operations, **__):
            for operation in operations:
                added = isinstance(operation, huggingface_hub.CommitOperationAdd)
                (files.add if added else files.remove)(operation.path_in_repo)
            return huggingface_hub.CommitInfo("https://huggingface.co/nobody/nothing/commit/0", "", "", "0")

    def push(trainer):
        huggingface_hub.constants.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_DISABLE_XET = True
        client = Repository()
        transformers.trainer.hf_api, transformers.trainer.upload_folder = lambda: client, client.upload_folder
        trainer.args.push_to_hub, trainer.hub_model_id, trainer.push_in_progress = True, "nobody/nothing", None
        trainer.add_callback(type("Wait", (TrainerCallback,), {"on_save": lambda *_, **__: wait(trainer)}))

    def wait(trainer):
        for job in trainer.push_in_progress.jobs:
            job.result()

    files = set()
    settings = {"max_steps": 3, "save_steps": 1, "hub_strategy": "checkpoint"}
    uploaded = run_trainer(1, tmp_path, "plain", before=push, after=lambda _: files, **settings).extra
    last = {name.removeprefix("last-checkpoint/") for name in uploaded if name.startswith("last-checkpoint/")}
    assert last == set(files_under(tmp_path / "checkpoint-3")) and MARKER not in uploaded


@pytest.mark.slow
def test_a_compiled_model_is_saved_under_its_plain_names(tmp_path):
    def compiled(trainer):
        assert type(trainer.model_wrapped).__name__ == "OptimizedModule"

    def work():
        os.environ.pop("TORCHDYNAMO_DISABLE")
        torch._dynamo.config.disable = True  # the wrapper is real; tracing would only take time
        return fit(tmp_path / "run", torch_compile=True, torch_compile_backend="eager", after=compiled)

    unbroken = run_ranks(1, work)[0]
    assert_holds(AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "checkpoint-3"), unbroken.states[3])
    assert_same_run(resumed_copy(tmp_path, 3, 2, "zero2"), unbroken, after=3)


def test_seq2seq_trainer(tmp_path):
    def t5():
        sizes = {"d_model": 10, "d_kv": 3, "d_ff": 7, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=53, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)

    settings = {"trainer_class": transformers.Seq2SeqTrainer, "arguments_class": transformers.Seq2SeqTrainingArguments}
    # T5 takes the token count but ignores it, so its loss would grow with the number of micro batches.
    settings["before"] = lambda trainer: setattr(trainer, "model_accepts_loss_kwargs", False)
    unbroken = run_trainer(2, tmp_path / "run", "zero2", make_model=t5, max_steps=5, **settings)
    assert_same_run(resumed_copy(tmp_path, 3, 3, "ddp", make_model=t5, max_steps=5, **settings), unbroken, after=3)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run" / "checkpoint-3")
    assert_holds(model, unbroken.states[3])


def test_a_model_that_is_not_from_transformers_and_a_subclass_with_files_of_its_own(tmp_path):
    class WithNotes(Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            torch.save(self.state.global_step, f"{output_dir}/notes-{self.args.process_index}.pt")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.notes = checkpoint and torch.load(f"{checkpoint}/notes-0.pt")

    settings = {"make_model": models.Odd, "trainer_class": WithNotes, "max_steps": 5}
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    resumed = resumed_copy(tmp_path, 3, 1, "zero3", after=lambda trainer: trainer.notes, **settings)
    assert_same_run(resumed, unbroken, after=3)
    assert resumed.extra == 3
    models.Odd().load_state_dict(load_file(tmp_path / "run" / "checkpoint-3" / "model.safetensors"))


def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    def unsaveable():
        class WithHandle(models.Odd):
            def get_extra_state(self):
                return {"log": object()}

        return WithHandle()

    def fail_on_step(trainer):
        trainer.training_step = None

    for kind, message in run_ranks(2, error_of, fit, tmp_path, "zero2", make_model=unsaveable, before=fail_on_step):
        assert kind is unified_ckpt.UnsupportedError and "['log']" in message
    kind, message = run_ranks(
        1,
        error_of,
        fit,
        tmp_path,
        "fsdp2",
        fsdp_config={"version": 1, "sync_module_states": False},
        before=fail_on_step,
    )[0]
    assert kind is unified_ckpt.UnsupportedError and "FSDP1" in message


def test_setups_whose_save_would_hang_are_refused(tmp_path):
    def prompt_tuned():
        return get_peft_model(models.llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    for kind, message in run_ranks(2, error_of, fit, tmp_path, "zero3", make_model=prompt_tuned):
        assert kind is unified_ckpt.UnsupportedError and "prompt encoder" in message
    run_trainer(2, tmp_path, "zero2", make_model=prompt_tuned, stop=1)
    assert load_file(tmp_path / "checkpoint-1" / "adapter_model.safetensors")["prompt_embeddings"].shape == (2, 12)

    def as_if_loaded_sharded(trainer):
        trainer.is_distributed_loading_by_transformers = True

    assert "distributed_config" in run_ranks(1, error_of, fit, tmp_path, before=as_if_loaded_sharded)[0][1]
