"""Trainer under ZeRO-3 as users run it: with its model file, and with a tracker that is offline."""

import gc
import os
import shutil
import time
from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

import unified_ckpt
from benchmarks.jobs import BUCKETS, DEVICE, batch_shape, llama
from benchmarks.measuring import StepWaits, bytes_read, emptied, everyones, raw_read, raw_write, size_of, sync
from unified_ckpt.manager.registry import settle

SWITCHES = {
    "stock": {},
    "ours": {"unified_checkpoint": True},
    "background": {"unified_checkpoint": True, "unified_checkpoint_config": {"async_save": True}},
}


class Tokens(torch.utils.data.Dataset):
    def __init__(self, length):
        self._length = length

    def __len__(self):
        return 100_000

    def __getitem__(self, number):
        ids = torch.randint(1000, (self._length,), generator=torch.Generator().manual_seed(number))
        return {"input_ids": ids, "labels": ids}


class SaveTimer(TrainerCallback):
    """Times all that Trainer does between two steps. It has no `on_save`, for which a background save would wait."""

    def __init__(self, figures, folder, contender):
        self._figures, self._folder, self._contender = figures, folder, contender
        self._timing, self._waits = ExitStack(), None
        self.trainer = None

    def on_step_end(self, args, state, control, **_):
        settle()
        step, name = state.global_step, f"Trainer save: {self._contender}"
        if self._waits is not None:
            waited, self._waits = self._waits.stop(), None
            if step > 2:
                self._figures.note("Trainer save: blocked", self._returned - self._start + waited)
        if step > 2 and self._contender == "ours":
            scratch, saved = self._folder.parent / "scratch", self._folder / f"checkpoint-{step - 1}"
            raw_write(self._figures, "Trainer save: raw disk", scratch, size_of(saved))
        if step == state.max_steps:
            control.should_save = False
            return
        # The last two stay, so that a resume has one to fall back on.
        if dist.get_rank() == 0:
            shutil.rmtree(self._folder / f"checkpoint-{step - 2}", ignore_errors=True)
            os.sync()
        if self._contender == "background":
            self._waits = StepWaits(self.trainer.deepspeed.basic_optimizer)
        # The first save of a job also makes its plan and its buffers.
        self._timing.enter_context(self._figures.measure(name if step > 1 else f"{name}, first"))
        self._start = time.perf_counter()

    def on_step_begin(self, args, state, control, **_):
        self._returned = time.perf_counter()
        if state.global_step and self._contender == "stock":
            everyones(None)
            sync(self._folder / f"checkpoint-{state.global_step}")
        if self._waits is not None:
            self._waits.follow_the_save()
        self._timing.close()


class Begun(Exception):
    """The run has come to its first step."""


class StopAtFirstStep(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        raise Begun


def new_trainer(folder, contender, settings, callback):
    gc.collect()
    # With the package on, a resume from a stock checkpoint would check its files first.
    (unified_ckpt.disable if contender == "stock" else unified_ckpt.enable)()
    model, (samples, length) = llama(settings.millions), batch_shape(settings.tokens)
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": contender == "stock", **BUCKETS}
    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    args = TrainingArguments(
        str(folder),
        max_steps=settings.rounds + 2,
        save_steps=1,
        per_device_train_batch_size=samples,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        optim="adamw_torch_fused",
        deepspeed={"zero_optimization": zero, "bf16": {"enabled": True}, **automatic},
        report_to=settings.tracker,
        disable_tqdm=True,
        **SWITCHES[contender],
    )
    return Trainer(model=model, args=args, train_dataset=Tokens(length), callbacks=[callback])


def release(trainer):
    engine = trainer.model_wrapped
    # On a CPU, Accelerate falls back to DDP without a word.
    assert engine.zero_optimization_stage() == 3
    engine.destroy()
    trainer.accelerator.free_memory()


def saving(figures, folder, settings):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    os.environ.update(dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(emptied(folder))))
    for contender in SWITCHES:
        timer = SaveTimer(figures, folder / contender, contender)
        timer.trainer = new_trainer(folder / contender, contender, settings, timer)
        timer.trainer.train()
        release(timer.trainer)
    emptied(folder / "background")


def resuming(figures, folder, settings):
    """On the layout that saved, since stock can take no other."""
    settings.tracker = "none"  # it takes seconds to start, for every contender alike
    newest = folder / "ours" / f"checkpoint-{settings.rounds + 1}"
    for _ in range(settings.rounds):
        for name, contender, resume in (("set-up", "stock", None), ("stock", "stock", True), ("ours", "ours", True)):
            trainer = new_trainer(folder / contender, contender, settings, StopAtFirstStep())
            sync(folder / contender, forget=True)
            before = bytes_read()
            with figures.measure(f"Trainer resume: {name}"), suppress(Begun):
                trainer.train(resume_from_checkpoint=resume)
            assert trainer.state.global_step == (settings.rounds + 1 if resume else 0)
            read = bytes_read() - before
            trainer = release(trainer)
        (data,) = newest.glob("unified-*")
        figures.note("Trainer resume: bytes read", read / size_of(data))
        raw_read(figures, "Trainer resume: bare reads", data)
