"""Runs a function on real ranks over gloo. Ranks are forked, so the imports are paid for once."""

import gc
import importlib
import importlib.metadata
import logging
import multiprocessing
import os
import re
import socket
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

import unified_ckpt
from tests.support import gpus, releases

# Neither may be compiled: one is an optional speed-up, and the other is only refused on some processors.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True
deepspeed.get_accelerator().supported_dtypes = lambda: [torch.float, torch.half, torch.bfloat16]
deepspeed.utils.logger.setLevel(logging.ERROR)
if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 calls them, and early releases have them only for GPUs
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None
if releases.before(deepspeed="0.19"):  # 0.18.9 leaves its flat weights in the graph, and gloo cannot gather into them
    _flatten = DeepSpeedZeroOptimizer.flatten_dense_tensors_aligned
    DeepSpeedZeroOptimizer.flatten_dense_tensors_aligned = lambda *args, **kwargs: _flatten(*args, **kwargs).detach()
torch.set_num_threads(1)
unified_ckpt.enable()


_IMPORTED_ON_FIRST_USE = [
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torch._inductor.compiler_bisector",
    "torch._subclasses.schema_check_mode",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.profiler._cupti_monitor",
]


@cache
def _warm_up():
    """Do once, before the fork, what the libraries would do in every rank."""
    for name in _IMPORTED_ON_FIRST_USE:
        with suppress(ImportError):  # not in every release
            importlib.import_module(name)
    with suppress(ImportError):  # this builds a table of a thousand regular expressions
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    # Accelerate asks for these again and again, and each answer parses the package's whole description.
    for name in ("metadata", "version"):
        setattr(importlib.metadata, name, cached := cache(getattr(importlib.metadata, name)))
        for library in ("accelerate", "deepspeed", "torch", "transformers"):
            cached(library)


def run_ranks(world, work, *args, seconds=400, group_timeout=200, may_die=False, **kwargs):
    """Each rank's result of `work`. Any rank's exception fails the test, unless ranks `may_die`: those give None."""
    _warm_up()
    with tempfile.TemporaryDirectory() as folder, socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(64)
        gc.freeze()  # DeepSpeed collects garbage often, which would walk and copy every imported module
        setup = (world, listener, Path(folder), group_timeout, lambda: work(*args, **kwargs))
        ranks = [multiprocessing.get_context("fork").Process(target=_rank, args=(n, *setup)) for n in range(world)]
        for rank in ranks:
            rank.start()
        listener.close()
        results = [Path(folder, f"{n}.result") for n in range(world)]
        deadline = time.monotonic() + seconds
        while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            if any(rank.exitcode for rank in ranks):
                deadline = min(deadline, time.monotonic() + (may_die if may_die else 1))
                if all(rank.exitcode is not None or results[n].exists() for n, rank in enumerate(ranks)):
                    break
            time.sleep(0.01)
        for rank in ranks:
            rank.kill()
            rank.join()
        failures = "".join(path.read_text() for path in sorted(Path(folder).glob("*.error")))
        if skipped := re.search(r"^(?:\w+\.)*Skipped: (.*)", failures, re.MULTILINE):
            pytest.skip(skipped[1])
        if not may_die:
            if failures:
                raise AssertionError(failures)
            assert all(path.exists() for path in results), f"exit codes: {[rank.exitcode for rank in ranks]}"
        return [torch.load(path, "cpu", weights_only=False) if path.exists() else None for path in results]


def _rank(rank, world, listener, folder, group_timeout, work):
    try:
        torch.set_num_threads(1)  # a fork drops the thread pool of torch, and threads would race to make the next
        port = listener.getsockname()[1]
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_SIZE=str(world))
        # Given a bound socket, the store listens on loopback alone.
        descriptor = {"master_listen_fd": listener.detach()} if rank == 0 else listener.close() or {}
        descriptor["use_libuv"] = torch.__version__ >= "2.13"  # earlier, it could not take a socket
        store = dist.TCPStore("127.0.0.1", port, world, rank == 0, timedelta(seconds=100), **descriptor)
        dist.init_process_group(
            gpus.claim(rank, world), store=store, rank=rank, world_size=world, timeout=timedelta(seconds=group_timeout)
        )
        # Work that destroys the group, or dies, would cut off a peer that is still connecting.
        (folder / f"{rank}.connected").touch()
        _wait_for_all(folder, world, "connected")
        torch.save(work(), folder / f"{rank}.partial")
        os.rename(folder / f"{rank}.partial", folder / f"{rank}.result")
        # The store lives in rank 0, and peers may still be reading from this rank's sockets.
        _wait_for_all(folder, world, "result")
    except BaseException:
        (folder / f"{rank}.error").write_text(f"\nrank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def _wait_for_all(folder, world, suffix):
    while len(list(folder.glob(f"*.{suffix}"))) < world and not list(folder.glob("*.error")):
        time.sleep(0.005)


def error_of(call, *args, **kwargs):
    """The class and the message of the package's error that a call must raise."""
    try:
        call(*args, **kwargs)
    except unified_ckpt.CheckpointError as error:
        return type(error), str(error)
    raise AssertionError("nothing was raised")


@contextmanager
def logged():
    """The package's warnings, as a list that fills."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("unified_ckpt").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("unified_ckpt").removeHandler(handler)
