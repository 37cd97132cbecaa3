"""Where a rank stands in the launched job, and how it reaches the others."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from unified_ckpt.errors import OptionError, RankError

# What srun and mpirun set.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


@dataclass(frozen=True)
class Launch:
    """What torchrun, or another launcher, put in the environment. The defaults are for a process on its own."""

    rank: int = 0
    size: int = 1
    # The same, within this node.
    local_rank: int = 0
    local_size: int = 1
    # Where the job's store listens.
    address: str = ""
    port: int = 0

    @classmethod
    def from_environment(cls) -> Launch:
        size = _number("WORLD_SIZE", 1)
        started_by = next((name for name in _TASK_COUNTS if _number(name, 1) > 1), None)
        if started_by and not os.environ.get("WORLD_SIZE"):
            raise OptionError(
                f"{started_by} shows several processes, but WORLD_SIZE is not set, so each would test only itself. "
                "Start this with torchrun."
            )
        if size == 1:
            return cls()
        needed = ("RANK", "MASTER_ADDR", "MASTER_PORT")
        if missing := [name for name in needed if not os.environ.get(name)]:
            raise OptionError(f"WORLD_SIZE is {size}, but {missing[0]} is not set. Start this with torchrun.")
        return cls(
            rank=_number("RANK"),
            size=size,
            local_rank=_number("LOCAL_RANK"),
            local_size=_number("LOCAL_WORLD_SIZE", _number("LOCAL_SIZE", 1)),
            address=os.environ["MASTER_ADDR"],
            port=_number("MASTER_PORT"),
        )

    @property
    def hosts_store(self) -> bool:
        return self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def connect(self, prefix: str, timeout: float, host: bool = False) -> dist.Store:
        """The job's store, with every key under the prefix."""
        try:
            store = dist.TCPStore(
                self.address, self.port, is_master=host, timeout=timedelta(seconds=timeout), wait_for_workers=False
            )
        except dist.DistError as error:
            raise RankError(f"Could not reach rank 0 at {self.address}:{self.port}: {error}") from None
        return dist.PrefixStore(prefix, store)


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise OptionError(f"Bad value {text!r} for the environment variable {name}: expected a whole number.")
    return int(text)
