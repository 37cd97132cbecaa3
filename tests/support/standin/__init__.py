"""A stand-in CUDA device for torch's CPU build, so that code for devices runs where there is no GPU.

    python -m tests.support.standin pytest tests/devices      # any command, and the processes that it starts

It shows host access to device memory, mixed devices, host tensors on an "nccl" group, a missing wait for a stream,
CUDA calls after a fork, device memory in use, and the connections that NCCL would make. It cannot show real kernels,
NCCL itself, a missing `record_stream`, or time. A run on the stand-in is never a run on a GPU.
"""

import fcntl
import hashlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import launchers

HERE = Path(__file__).parent
ACTIVE = "STANDIN_LIBRARY" in os.environ
# NCCL runs these as sends and receives, which connect pairs of ranks. All others share the group's rings and trees.
WITH_ONE_PEER = {"send", "recv"}
WITH_THE_ROOT = {"gather", "scatter"}
WITH_EVERY_PEER = {"alltoall", "alltoall_base"}


def environment(devices=8):
    """The variables that put a new Python process, and those that it starts, on the stand-in."""
    return {
        "STANDIN_LIBRARY": str(library()),
        "STANDIN_DEVICES": str(devices),
        "PYTHONPATH": launchers.environment()["PYTHONPATH"],
        "TEST_ON_GPUS": "1",
        "DS_ACCELERATOR": "cuda",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "USE_HUB_KERNELS": "0",  # Transformers would download real CUDA kernels
    }


def library():
    """The compiled device, which is built once for these sources and this torch."""
    torch = importlib.metadata.distribution("torch")
    sources = b"".join(path.read_bytes() for path in sorted((HERE / "native").iterdir()))
    cache = Path(os.environ.get("TORCH_EXTENSIONS_DIR", Path(sys.prefix, "extensions")))
    built = cache / f"standin-{torch.version}-{hashlib.sha256(sources).hexdigest()[:12]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with open(built.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            root, partial = torch.locate_file("torch"), built.with_suffix(".partial")
            command = ["c++", "-std=c++20", "-shared", "-fPIC", HERE / "native/device.cpp", "-o", partial]
            with_torch = [f"-isystem{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, *with_torch], check=True)
            partial.rename(built)
    return built


def devices_with_a_context():
    """On a GPU, each costs this process some hundreds of MiB."""
    import torch

    return [index for index in range(torch.cuda.device_count()) if torch.ops.standin.has_context(index)]


def streams_made():
    import torch

    return torch.ops.standin.streams_made()


class Collective(NamedTuple):
    group: str  # the process group's `group_name`
    size: int
    rank: int  # this process's, within the group
    name: str  # c10d's, such as "allreduce", "allgather_base" or "send"
    peer: int  # the root, source or destination within the group, or -1


def collectives():
    """What this process has run on "nccl" groups so far, in order."""
    import torch

    rows = (line.split() for line in torch.ops.standin.collectives())
    return [
        Collective(group, int(size), int(rank), name.removeprefix("c10d::").strip("_"), int(peer))
        for group, size, rank, name, peer in rows
    ]


def connections():
    """What NCCL would have set up for those: (group, "ring") for a communicator, and (group, peer) for a pair."""
    made = set()
    for call in collectives():
        peers = []
        if call.name in WITH_EVERY_PEER or (call.name in WITH_THE_ROOT and call.rank == call.peer):
            peers = range(call.size)
        elif call.name in WITH_ONE_PEER | WITH_THE_ROOT:
            peers = [call.peer]
        made |= {(call.group, "ring"), *((call.group, peer) for peer in peers if peer != call.rank)}
    return made
