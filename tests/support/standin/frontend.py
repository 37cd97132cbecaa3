"""The parts of `torch.cuda` and NCCL that a CPU build of torch lacks, in terms of the compiled stand-in."""

import os
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from types import SimpleNamespace

import torch
import torch._dynamo  # on import it reads CUDA's bindings if there is a device, and this build has none
import torch.distributed as dist
from torch import accelerator

from tests.support.standin import connections

DEVICES = range(int(os.environ["STANDIN_DEVICES"]))
# The driver counts NCCL's buffers, and torch does not.
CONNECTION_BYTES = 32 << 20
native = torch.ops.standin


def index(device=None):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if device is None else device


def for_any_device(call):
    return lambda device=None: call(index(device))


def nothing(*args, **kwargs):
    pass


@cache
def process_that_started_cuda():
    return os.getpid()


def start_cuda():
    if process_that_started_cuda() != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


def set_device(device):
    start_cuda()
    accelerator.set_device_index(index(device))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", index(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def elapsed_time(self, end):
        """Torch's own refuses a subclass, and the stand-in keeps no time."""
        return 1.0


class DeviceContext:
    def __init__(self, device):
        self.idx = index(device)

    def __enter__(self):
        self.before = index()
        accelerator.set_device_index(self.idx)

    def __exit__(self, *error):
        accelerator.set_device_index(self.before)


@contextmanager
def stream_context(stream):
    if stream is None:
        yield
        return
    with DeviceContext(stream.device):
        before = accelerator.current_stream()
        accelerator.set_stream(stream)
        try:
            yield
        finally:
            accelerator.set_stream(before)


def seed(value, devices):
    for device in devices:
        native.set_rng_state(torch.Generator().manual_seed(int(value)).get_state(), device)


def memory_info(device=None):
    free, total = torch._C._accelerator_getMemoryInfo(index(device))
    return free - CONNECTION_BYTES * len(connections()), total


def properties(device=None):
    start_cuda()
    return SimpleNamespace(name="stand-in", major=9, minor=0, multi_processor_count=1, total_memory=memory_info()[1])


def as_tensor(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def move_storage(storage, device, non_blocking):
    return storage if storage.device == device else as_tensor(storage).to(device).untyped_storage()


def resize_storage(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    native.resize_storage(as_tensor(storage), size)
    return storage


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """Torch registers it for device tensors alone, so host tensors are refused as on NCCL."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def install():
    generators = {
        "get_rng_state": lambda device="cuda": native.get_rng_state(index(device)),
        "set_rng_state": lambda state, device="cuda": native.set_rng_state(state, index(device)),
        "manual_seed": lambda value: seed(value, [index()]),
        "manual_seed_all": lambda value: seed(value, DEVICES),
    }
    vars(torch.cuda.random).update(generators)
    vars(torch.cuda).update(
        generators,
        init=start_cuda,
        _lazy_init=start_cuda,
        is_available=lambda: True,
        is_initialized=lambda: any(map(native.has_context, DEVICES)),
        device_count=lambda: len(DEVICES),
        current_device=index,
        set_device=set_device,
        device=DeviceContext,
        get_device_properties=properties,
        is_bf16_supported=lambda including_emulation=True: True,
        Stream=Stream,
        Event=Event,
        stream=stream_context,
        current_stream=lambda device=None: accelerator.current_stream(index(device)),
        default_stream=lambda device=None: torch.Stream(stream_id=0, device_index=index(device), device_type=1),
        set_stream=accelerator.set_stream,
        synchronize=lambda device=None: accelerator.synchronize(index(device)),
        is_current_stream_capturing=lambda: False,
        _sleep=lambda cycles: native.sleep(),
        empty_cache=nothing,
        mem_get_info=memory_info,
    )
    counters = ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "memory_stats"]
    for name in (*counters, "reset_peak_memory_stats"):
        setattr(torch.cuda, name, for_any_device(getattr(accelerator, name)))
    accelerator.get_memory_info = accelerator.memory.get_memory_info = memory_info
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = nothing
    torch.storage._to = move_storage
    torch.UntypedStorage.resize_ = resize_storage

    torch.cuda.nccl.version = lambda: (2, 27, 0)
    dist.distributed_c10d._NCCL_AVAILABLE = True
    dist.distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.Logger.set_runtime_stats_and_log = nothing  # DDP's timer for devices is not in this build
