"""A load reads each byte once, and gets the same bytes past the page cache as through it."""

import ctypes
import errno
import mmap
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import unified_ckpt
from tests.support.engines import adamw
from tests.support.gpus import device
from tests.support.oracle import assert_same_state, torch_state
from tests.support.ranks import run_ranks
from unified_ckpt.storage import LocalStore
from unified_ckpt.storage.local import _file_system


@pytest.mark.slow
@pytest.mark.parametrize(
    "replicas, shards, precision", [(3, 1, "exact"), (2, 2, "exact"), (3, 2, "exact"), (2, 1, "int8")]
)
def test_what_replicas_want_is_read_by_one_of_them(tmp_path, replicas, shards, precision):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(4))).to(device())
        model.register_buffer("table", torch.randn(300, 300).to(device()))
        if shards > 1:
            fully_shard(model, mesh=init_device_mesh(device().type, (replicas, shards), mesh_dim_names=("r", "s")))
        optimizer = adamw(model.parameters())
        model(torch.randn(2, 600).to(device())).sum().backward()
        optimizer.step()
        return model, optimizer

    def work():
        first, second, sizes, read = build(1), build(2), [], LocalStore.read_once
        unified_ckpt.save(tmp_path, *first, optimizer_precision=precision)
        LocalStore.read_once = lambda *args: (sizes.append(len(args[3])), read(*args))
        unified_ckpt.load(tmp_path, *second)
        assert_same_state(torch_state(*second), torch_state(*first), skip=[] if precision == "exact" else ["exp_avg"])
        return sum(sizes)

    read = run_ranks(replicas * shards, work)
    assert 1 <= sum(read) / sum(file.stat().st_size for file in tmp_path.glob("*/*")) < 1.1
    assert max(read) < 1.2 * min(read)


@pytest.mark.parametrize("refused", [False, True])
def test_direct_reads_at_any_alignment(tmp_path, monkeypatch, refused):
    def preadv(descriptor, buffers, offset):
        if refused and len(buffers[0]) % 4096 == 0:
            raise OSError(errno.EINVAL, "this mount takes the flag and refuses the read")
        return stock(descriptor, buffers, offset)

    generator, store, stock = random.Random(0), LocalStore(str(tmp_path)), os.preadv
    (tmp_path / "file").write_bytes(data := generator.randbytes(10 << 20))
    monkeypatch.setattr("unified_ckpt.storage.direct_io._is_cold", lambda *_: True)
    monkeypatch.setattr(os, "preadv", preadv)
    for _ in range(40):
        offset, place, size = (
            generator.randrange(9000),
            generator.randrange(9000),
            generator.randrange(1 << 18, 9 << 20),
        )
        memory = bytearray(place + size + 9)
        store.read_once("file", offset, memoryview(memory)[place:-9])
        assert memory == bytes(place) + data[offset : offset + size] + bytes(9)
    with pytest.raises(unified_ckpt.CorruptCheckpointError, match="truncated"):
        store.read_once("file", 2 << 20, memoryview(bytearray((8 << 20) + 1)))


def cached_share(path):
    """What the kernel says of the file's pages."""
    with open(path, "rb") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-len(memory) // mmap.PAGESIZE), np.uint8)
    arguments = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), ctypes.c_void_p(pages.ctypes.data)
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return (pages & 1).mean()


def test_a_cold_file_is_read_past_the_page_cache(tmp_path):
    path, data, size = tmp_path / "file", random.Random(0).randbytes(16 << 20), 1 << 20
    with path.open("wb", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if _file_system(str(tmp_path)) not in ("ext4", "xfs") or cached_share(path):
        pytest.skip("this file system cannot tell what is cached")
    memory = memoryview(bytearray(len(data)))
    for start in range(0, len(data), size):
        LocalStore(str(tmp_path)).read_once("file", start, memory[start : start + size])
    # A fast disk sometimes answers the look into the cache at once, and that piece is then read through it.
    assert memory == data and cached_share(path) < 1
