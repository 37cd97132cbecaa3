"""The real Trainer on every backend, with a record of what each step saw."""

import json
import os
import shutil
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import transformers.trainer
from accelerate import DistributedType, PartialState
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.support import models, releases
from tests.support.gpus import device
from tests.support.oracle import engine_state, torch_state
from tests.support.ranks import logged, run_ranks

if releases.before(transformers="5"):
    transformers.trainer.round = lambda value, digits: value  # it would log losses to four places


def sample(number):
    ids = torch.randint(models.VOCABULARY, (6,), generator=torch.Generator().manual_seed(number))
    # The first two tokens spell the sample's number.
    ids[:2] = torch.tensor(divmod(number, models.VOCABULARY))
    # The first token is never predicted, and only some releases count its label when they average the loss.
    return {"input_ids": ids, "labels": torch.cat([torch.tensor([-100]), ids[1:]])}


class Samples(torch.utils.data.Dataset):
    def __init__(self, length=60):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        return sample(number)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, length=1000):
        self.length = length

    def __iter__(self):
        return map(sample, range(self.length))


def deepspeed_config(stage, **extra):
    small = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    if stage == 3:
        small |= {"stage3_param_persistence_threshold": 12, "stage3_prefetch_bucket_size": 500}
    batch_keys = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"]
    return {
        **dict.fromkeys([*batch_keys, "gradient_clipping"], "auto"),
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, **small},
        **extra,
    }


def arguments(folder, backend, arguments_class=TrainingArguments, ds_extra=(), gathers_weights=False, **settings):
    """`backend` is "plain" (one process with no group), "ddp", "fsdp2" or "zero0" to "zero3"."""
    if backend == "plain" and dist.is_initialized():
        dist.destroy_process_group()
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    defaults = {
        "unified_checkpoint": True,
        "use_cpu": device().type == "cpu",
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "save_steps": 3,
        "disable_tqdm": True,
        "report_to": [],
        "ddp_find_unused_parameters": False,
    }
    if backend.startswith("zero"):
        defaults["deepspeed"] = deepspeed_config(int(backend[4]), **dict(ds_extra))
    if backend == "zero3" and gathers_weights:
        defaults["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    if backend == "fsdp2":
        defaults |= {"fsdp": True, "fsdp_config": {"version": 2}}
    args = arguments_class(str(folder), **_as_this_release_spells(defaults | settings))
    if backend == "fsdp2":
        # Accelerate turns FSDP on only for accelerators.
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    return args


def _as_this_release_spells(settings):
    if settings.get("enable_jit_checkpoint"):
        releases.require("enable_jit_checkpoint", transformers="5")
    if releases.before(transformers="5.2") and "train_sampling_strategy" in settings:
        assert settings.pop("train_sampling_strategy") == "group_by_length"
        settings["group_by_length"] = True
    if settings.get("fsdp"):
        settings["fsdp_config"] = {"sync_module_states": False} | settings["fsdp_config"]  # it wants an accelerator
        if releases.before(transformers="5"):
            os.environ["FSDP_VERSION"] = str(settings["fsdp_config"]["version"])
            os.environ["FSDP_STATE_DICT_TYPE"] = settings["fsdp_config"].get("state_dict_type", "FULL_STATE_DICT")
    return settings


def assert_backend(trainer, backend):
    """On a CPU, Accelerate falls back to DDP without a word."""
    wrapped = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
    if backend.startswith("zero"):
        assert type(wrapped).__name__ == "DeepSpeedEngine" and wrapped.zero_optimization_stage() == int(backend[4])
    elif backend == "fsdp2":
        assert isinstance(wrapped, torch.distributed.fsdp.FSDPModule)
    else:
        assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel) == (backend == "ddp")


def trainer_state(trainer):
    if trainer.is_deepspeed_enabled:
        return engine_state(trainer.model_wrapped)
    return torch_state(trainer.model, trainer.optimizer.optimizer)


@dataclass
class Record:
    """By step: the samples of all ranks, the learning rate and the loss."""

    samples: dict = field(default_factory=dict)
    rates: dict = field(default_factory=dict)
    losses: dict = field(default_factory=dict)
    # The whole state at the start, at each save, and at the end.
    states: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)
    extra: object = None

    def seen(self, after=0):
        return sum((samples for step, samples in self.samples.items() if step > after), Counter())


class _Recorder(TrainerCallback):
    def __init__(self, trainer, stop):
        self.trainer, self.stop, self.record = trainer, stop, Record()
        training_step = trainer.training_step

        def watched(model, inputs, *rest):
            numbers = (inputs["input_ids"][:, 0] * models.VOCABULARY + inputs["input_ids"][:, 1]).tolist()
            self.record.samples.setdefault(trainer.state.global_step + 1, Counter()).update(numbers)
            return training_step(model, inputs, *rest)

        trainer.training_step = watched

    def on_train_begin(self, args, state, control, **_):
        self.record.states["start"] = trainer_state(self.trainer)

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.record.rates[state.global_step + 1] = optimizer.param_groups[0]["lr"]

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.stop:
            control.should_save = control.should_training_stop = True

    def on_save(self, args, state, control, **_):
        self.record.states[state.global_step] = trainer_state(self.trainer)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.record.losses[state.global_step] = logs["loss"]


def fit(folder, backend="ddp", *, resume=None, stop=None, make_model=models.llama, data=None, **settings):
    """On one rank: train, from a seed that differs when resuming. `before` and `after` are called with the Trainer."""
    before, after = (settings.pop(name, lambda trainer: None) for name in ("before", "after"))
    trainer_class, keywords = settings.pop("trainer_class", Trainer), settings.pop("trainer_keywords", {})
    with logged() as warnings:
        # The model comes first, or the arguments would make `from_config` shard it as it is built.
        model = models.build(make_model, settings.pop("seed_of_model", 2 if resume else 1))
        args = arguments(folder, backend, **settings)
        trainer = trainer_class(model=model, args=args, train_dataset=Samples() if data is None else data, **keywords)
        trainer.remove_callback(next(type(c) for c in trainer.callback_handler.callbacks if "Printer" in str(type(c))))
        recorder = _Recorder(trainer, stop)
        trainer.add_callback(recorder)
        if not trainer.is_deepspeed_enabled and releases.before(transformers="5.5.4"):
            trainer.accelerator.gradient_accumulation_steps = 1  # some releases would divide the gradients twice
        before(trainer)
        trainer.train(resume_from_checkpoint=resume)
    assert_backend(trainer, backend)
    record = recorder.record
    record.states["end"], record.warnings, record.extra = trainer_state(trainer), warnings, after(trainer)
    return record


def run_trainer(world, folder, backend="ddp", **settings):
    return merged(run_ranks(world, fit, folder, backend, **settings))


def resumed_copy(tmp_path, step, world, backend, name="resumed", **settings):
    """Resume in a new folder that holds only the checkpoint of `step`."""
    folder = tmp_path / name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(tmp_path / "run" / f"checkpoint-{step}", folder / f"checkpoint-{step}")
    return run_trainer(world, folder, backend, resume=True, **settings)


def merged(records):
    for other in records[1:]:
        for step, samples in other.samples.items():
            records[0].samples[step] += samples
    return records[0]


def assert_same_run(resumed, unbroken, after, tolerance=1e-4):
    """From step `after` on: the same samples at every step, the same learning rates, and the same losses."""
    steps = [step for step in unbroken.samples if step > after]
    assert steps and list(resumed.samples) == steps
    for step in steps:
        assert resumed.samples[step] == unbroken.samples[step], step
        assert resumed.rates[step] == unbroken.rates[step], step
        assert abs(resumed.losses[step] - unbroken.losses[step]) <= tolerance, step


def saved_state(folder):
    return json.loads((folder / "trainer_state.json").read_text())
