"""NVMe offload. Swap files are plain arrays, so mapping one gives a tensor that is saved and filled like any other."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import time
import weakref
from typing import Any

import torch

from unified_ckpt.adapters.optimizers import kinds
from unified_ckpt.adapters.optimizers.owner import has_own_methods
from unified_ckpt.adapters.sharding import FlatParameter
from unified_ckpt.errors import StorageError, UnsupportedError

_TRIM_SECONDS = 0.01


class _Maps:
    """Hands the pages of live maps back to the page cache, so that the process does not grow to the state's size."""

    def __init__(self) -> None:
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._lock = threading.Lock()

    def open(self, path: str, numel: int, dtype: torch.dtype) -> torch.Tensor:
        # Unlike Python's mmap, this keeps no file descriptor, and a model has thousands of swap files.
        if not os.path.isfile(path) or os.path.getsize(path) < numel * dtype.itemsize:
            raise StorageError(f"DeepSpeed's swap file {path} is missing or short. Is another job using nvme_path?")
        tensor = torch.from_file(path, shared=True, size=numel, dtype=dtype, device="cpu")
        with self._lock:
            if not self._storages:
                threading.Thread(target=self._trim, name="unified_ckpt-nvme", daemon=True).start()
            self._storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def _trim(self) -> None:
        advise = ctypes.PyDLL(None).madvise
        while True:
            time.sleep(_TRIM_SECONDS)
            with self._lock:
                self._storages = [ref for ref in self._storages if self._trimmed(advise, ref())]
                if not self._storages:
                    return

    @staticmethod
    def _trimmed(advise: Any, storage: torch.UntypedStorage | None) -> bool:
        # On a shared map this loses nothing: written pages stay in the cache until they reach the disk.
        if storage is not None:
            advise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)
        return storage is not None


_maps = _Maps()


def _on_nvme(param: Any) -> bool:
    return getattr(getattr(param, "ds_tensor", None), "final_location", None) == "nvme"


def shard_of(param: Any) -> torch.Tensor:
    """This rank's share of a stage 3 parameter, wherever it is."""
    if not _on_nvme(param):
        return param.ds_tensor
    swapper = param.nvme_swapper
    swapper.synchronize_writes()
    return _maps.open(swapper.get_path(param, must_exist=True), param.partition_numel(), swapper.dtype)


def drop_buffers(module: torch.nn.Module) -> None:
    """Forget the shares that were read ahead."""
    params: list[Any] = list(filter(_on_nvme, module.parameters()))
    for param in params:
        param.nvme_swapper.synchronize_reads()
        param.nvme_swapper.remove_partition_and_release_buffers([param])


class Swapped(FlatParameter):
    """A sub group whose master and moments are in files. The optimizer holds empty tensors in their place."""

    def __init__(self, swapper: Any, stub: Any, optimizer: Any, group: dict[str, Any], params: list[Any]) -> None:
        kind = kinds.kind_of(optimizer)
        elementwise = not (group.get("use_muon") or kinds.is_opaque(optimizer) or has_own_methods(optimizer))
        if not elementwise or optimizer is not swapper.optimizer:
            raise UnsupportedError(f"Unified checkpoints do not support {kind} with NVMe offload. Offload to the CPU.")
        self._swapper, self._stub, self._info = swapper, stub, swapper.swap_params_info[stub.ds_id]
        super().__init__(self._map(stub.ds_id), optimizer, group, params, [])
        swapped = {id(context.compute_tensor) for context in self._info.tensors}
        self._state = {
            slot: self._map(value.ds_id) if id(value) in swapped else value
            for slot, value in optimizer.state.get(stub, {}).items()
        }

    @property
    def state(self) -> dict[str, Any]:
        return self._state

    def new_moment(self, slot: str, dtype: torch.dtype) -> torch.Tensor:
        name = f"{slot}-{self._stub.ds_id}"
        with open(self._path(name), "wb") as file:
            # A write to a map of a full disk would kill the process, so the space is claimed first.
            os.posix_fallocate(
                file.fileno(), 0, self._swapper._io_aligned_numel(self.master.numel()) * self.master.itemsize
            )
        return self._map(name)

    def set_state(self, state: dict[str, Any]) -> None:
        self._state, stubs = state, {}
        for slot, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == self.master.shape:
                stub: Any = torch.empty(0, dtype=value.dtype, device="cpu")
                stub.ds_id = f"{slot}-{self._stub.ds_id}"
                stubs[slot] = stub
        self.optimizer.state[self._stub] = state | stubs
        del self._info.tensors[1:]
        self._info.add_state_tensors(list(stubs.values()))
        self._info.has_state_tensors = bool(stubs)
        self._info.release_unswapped_gradients()

    def _path(self, name: str) -> str:
        return os.path.join(self._info.swap_folder, f"{name}.tensor.swp")

    def _map(self, name: str) -> torch.Tensor:
        return _maps.open(self._path(name), self._info.numel(), self._info.dtype())
