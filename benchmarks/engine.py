"""A bare engine's saves, gathers and resumes, beside DeepSpeed's own. Contenders take turns in one job."""

import subprocess
import sys
import time

import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state

import unified_ckpt
from benchmarks.jobs import new_engine, step
from benchmarks.measuring import StepWaits, bytes_read, emptied, everyones, raw_read, raw_write, size_of, sync

CONVERTER = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]


def stock_gather(engine, file):
    state = {}
    for name, param in engine.module.named_parameters():
        whole = {slot: safe_get_full_optimizer_state(param, slot) for slot in ("exp_avg", "exp_avg_sq")}
        if dist.get_rank() == 0:
            state[name] = {slot: tensor.cpu() for slot, tensor in whole.items()}
    if dist.get_rank() == 0:
        torch.save({"state": state}, file)
    sync(file.parent)


def in_background(figures, engine, folder, tokens):
    """A background save, and all the steps that it overlaps."""
    with figures.measure("step: alone"):
        step(engine, tokens)
    waits = StepWaits(engine.basic_optimizer)
    with figures.measure("background: whole"):
        start = time.perf_counter()
        saved = engine.save_unified(folder, async_save=True)
        returned = time.perf_counter()
        waits.follow_the_save()
        steps = 0
        while not steps or (steps < 10000 and not any(everyones((folder / "latest").exists()))):
            step(engine, tokens)
            steps += 1
        beside = (time.perf_counter() - returned) / steps
        saved.wait()
    figures.note("background: call", returned - start)
    figures.note("background: blocked", returned - start + waits.stop())
    figures.note("step: beside a background save", beside)


def saving(figures, folder, settings):
    small, engine = new_engine(settings.millions / 10, settings.stage), new_engine(settings.millions, settings.stage)
    for warmed in (small, engine):
        step(warmed, settings.tokens)
    for _ in range(settings.rounds):
        emptied(folder / "stock")
        with figures.measure("save: stock"):
            engine.save_checkpoint(str(folder / "stock"), "tag")
            sync(folder / "stock")
        for name, saver, place in (("save: ours", engine, "ours"), ("save: ours, a tenth", small, "tenth")):
            emptied(folder / place)
            with figures.measure(name):
                saver.save_unified(folder / place)
        raw_write(figures, "save: raw disk", folder / "scratch", size_of(folder / "ours"))
        file = emptied(folder / "scratch") / "optimizer.pt"
        with figures.measure("gather: stock"):
            stock_gather(engine, file)
        for name, gathered in (("gather: ours", engine), ("gather: ours, a tenth", small)):
            emptied(file.parent)
            with figures.measure(name):
                unified_ckpt.gather_optimizer(file, gathered)
        in_background(figures, engine, emptied(folder / "scratch"), settings.tokens)
    emptied(folder / "scratch")


def convert(figures, folder):
    """The converter's output stays in the page cache, as it would for a user."""
    out = folder / "universal"
    emptied(out)
    sync(folder, forget=True)
    words = ["--input_folder", folder / "tag", "--output_folder", out, "--inject_missing_state"]
    for name, given in (("resume: stock convert", words), ("resume: stock start-up", ["--help"])):
        start = time.perf_counter()
        if dist.get_rank() == 0:
            subprocess.run([*CONVERTER, *given], capture_output=True, check=True)
        figures.note(name, time.perf_counter() - start)


def resuming(figures, folder, settings):
    millions, stage = settings.millions, settings.stage
    for _ in range(settings.rounds):
        unified_ckpt.disable()
        convert(figures, folder / "stock")
        engine = new_engine(millions, stage, checkpoint={"load_universal": True})
        with figures.measure("resume: stock load"):
            assert engine.load_checkpoint(str(folder / "stock"), "universal")[0]
        unified_ckpt.enable()
        for size, place, label in ((millions / 10, "tenth", "ours, a tenth"), (millions, "ours", "ours")):
            engine = engine.destroy()
            engine = new_engine(size, stage)
            sync(folder / place, forget=True)
            before = bytes_read()
            with figures.measure(f"resume: {label}"):
                engine.load_unified(folder / place)
            read = bytes_read() - before
            # The first load has made the moments, which are training state. What this one takes is the load's own.
            sync(folder / place, forget=True)
            with figures.measure(f"second load: {label}"):
                engine.load_unified(folder / place)
        figures.note("resume: bytes read", read / size_of(folder / "ours"))
        engine = engine.destroy()
        raw_read(figures, "resume: bare reads", folder / "ours")
