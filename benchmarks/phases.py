"""A rank of `benchmarks.live`. It joins the others, runs one function, and leaves the figures in the store."""

import importlib
import json
import logging
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
import transformers

import unified_ckpt
from benchmarks.jobs import DEVICE
from benchmarks.measuring import Figures, everyones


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
    transformers.logging.disable_progress_bar()
    unified_ckpt.enable()
    store, figures = join(phase), Figures(settings.rest)
    module, function = phase.split(".")
    getattr(importlib.import_module(f"benchmarks.{module}"), function)(figures, Path(settings.folder), settings)
    if dist.get_rank() == 0:
        hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{os.cpu_count()} CPU cores"
        store.set(f"figures/{phase}", json.dumps({"hardware": hardware, "figures": figures}))
    everyones(None)
    os._exit(0)  # gloo's threads can abort the interpreter's shutdown


if __name__ == "__main__":
    main(sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2])))
