"""What a rank of `benchmarks.live` does. Contenders take turns in one job."""

import gc
import json
import logging
import os
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.utils import safe_get_full_optimizer_state
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import unified_ckpt
from benchmarks.measuring import Figures, bytes_read, emptied, everyones, raw_write, size_of, sync

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONVERTER = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]


def llama(millions):
    hidden = max(round((millions * 1e6 / 160.5) ** 0.5 / 64), 1) * 64
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 11 // 4, "vocab_size": hidden * 125 // 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=hidden // 64))
    # Much faster than a real initialisation, and neither checksums nor disks care.
    for tensor in (*model.to_empty(device=DEVICE).parameters(), *model.buffers()):
        tensor.detach().view(-1, tensor.shape[-1]).copy_(torch.randn(tensor.shape[-1]) / 50)
    return model


def new_engine(millions, stage, **config):
    gc.collect()
    model, zero = llama(millions), {"stage": stage, "reduce_bucket_size": 2e7, "allgather_bucket_size": 2e7}
    config |= {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def new_fsdp_job(millions):
    gc.collect()
    model = llama(millions)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def step(engine, tokens):
    tokens = tokens or (16 if DEVICE == "cpu" else 8192)
    ids = torch.randint(1000, (-(-tokens // 2048), min(tokens, 2048)), device=DEVICE)
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()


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
    marks = []

    def mark(*_):
        marks.append(time.perf_counter())

    # Hooks run in order, so these two enclose the save's wait.
    hooks = [engine.basic_optimizer.register_step_pre_hook(mark)]
    with figures.measure("step: alone"):
        step(engine, tokens)
    with figures.measure("background: whole"):
        marks[:] = [time.perf_counter()]
        saved = engine.save_unified(folder, async_save=True)
        mark()
        hooks.append(engine.basic_optimizer.register_step_pre_hook(mark))
        steps = 0
        while not steps or (steps < 10000 and not any(everyones((folder / "latest").exists()))):
            step(engine, tokens)
            steps += 1
        beside = (time.perf_counter() - marks[1]) / steps
        saved.wait()
    figures.note("background: blocked", sum(after - before for before, after in zip(marks[::2], marks[1::2])))
    figures.note("step: beside a background save", beside)
    for hook in hooks:
        hook.remove()


def saving(figures, folder, millions, stage, rounds, tokens):
    small, engine = new_engine(millions / 10, stage), new_engine(millions, stage)
    for warmed in (small, engine):
        step(warmed, tokens)
    for _ in range(rounds):
        emptied(folder / "stock")
        with figures.measure("save: stock"):
            engine.save_checkpoint(str(folder / "stock"), "tag")
            sync(folder / "stock")
        for name, saver, place in (("save: ours", engine, "ours"), ("save: ours, a tenth", small, "tenth")):
            emptied(folder / place)
            with figures.measure(name):
                saver.save_unified(folder / place)
        share = size_of(folder / "ours") / dist.get_world_size()
        figures.note("save: raw disk", raw_write(emptied(folder / "scratch") / str(dist.get_rank()), share))
        file = emptied(folder / "scratch") / "optimizer.pt"
        with figures.measure("gather: stock"):
            stock_gather(engine, file)
        emptied(file.parent)
        with figures.measure("gather: ours"):
            unified_ckpt.gather_optimizer(file, engine)
        in_background(figures, engine, emptied(folder / "scratch"), tokens)
    emptied(folder / "scratch")
    model, optimizer = new_fsdp_job(millions)
    for _ in range(rounds):
        writer = dcp.FileSystemWriter(emptied(folder / "dcp"), thread_count=4)
        with figures.measure("FSDP2 save: DCP"):
            dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), storage_writer=writer)
        emptied(folder / "fsdp")
        with figures.measure("FSDP2 save: ours"):
            unified_ckpt.save(folder / "fsdp", model, optimizer)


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


def resuming(figures, folder, millions, stage, rounds, tokens):
    for _ in range(rounds):
        unified_ckpt.disable()
        convert(figures, folder / "stock")
        engine = new_engine(millions, stage, checkpoint={"load_universal": True})
        with figures.measure("resume: stock load"):
            assert engine.load_checkpoint(str(folder / "stock"), "universal")[0]
        unified_ckpt.enable()
        for name, size, place in (
            ("resume: ours, a tenth", millions / 10, "tenth"),
            ("resume: ours", millions, "ours"),
        ):
            engine = engine.destroy()
            engine = new_engine(size, stage)
            sync(folder / place, forget=True)
            before = bytes_read()
            with figures.measure(name):
                engine.load_unified(folder / place)
        figures.note("resume: bytes read", (bytes_read() - before) / size_of(folder / "ours"))
        engine = engine.destroy()
    model, optimizer = new_fsdp_job(millions)
    for _ in range(rounds):
        sync(folder / "dcp", forget=True)
        with figures.measure("FSDP2 resume: DCP"):
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
            dcp.load(state, checkpoint_id=folder / "dcp")
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        sync(folder / "fsdp", forget=True)
        with figures.measure("FSDP2 resume: ours"):
            unified_ckpt.load(folder / "fsdp", model, optimizer)


def join(phase):
    rank, world, local = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    if DEVICE == "cuda":
        if local >= torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"host{rank}", LOCAL_RANK=str(local % torch.cuda.device_count()))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    patience = timedelta(hours=2)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=patience)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=dist.PrefixStore(phase, store), rank=rank, world_size=world, timeout=patience
    )
    return store


def main(phase, settings):
    warnings.simplefilter("ignore")
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would have to be compiled
    unified_ckpt.enable()
    store, figures = join(phase), Figures()
    {"saving": saving, "resuming": resuming}[phase](figures, Path(settings.pop("folder")), **settings)
    if dist.get_rank() == 0:
        hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{os.cpu_count()} CPU cores"
        job = f"{hardware}, {settings['millions']:g}M parameters, ZeRO-{settings['stage']}"
        store.set(f"figures/{phase}", json.dumps({"job": job, "figures": figures}))
    everyones(None)
    os._exit(0)  # gloo's threads can abort the interpreter's shutdown


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
