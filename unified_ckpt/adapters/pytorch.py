"""Plain PyTorch: one process, DDP, FSDP2 and HSDP."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from unified_ckpt.adapters import dtensors, process_groups, splits
from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.model_record import check_whole
from unified_ckpt.adapters.optimizer_kinds import refuse_wrapper
from unified_ckpt.adapters.sharding import Cut, FlatParameter, Run
from unified_ckpt.conventions import sections
from unified_ckpt.conventions.wrappers import COMPILED
from unified_ckpt.errors import OptionError, UnsupportedError
from unified_ckpt.source import Match

FSDP1_REFUSAL = (
    'FSDP1 flattens parameters out of reach. Use FSDP2: `fully_shard`, or `"version": 2` in fsdp_config. '
    "Transformers 4 ignores that key: set `fsdp_version: 2` in Accelerate's config, or FSDP_VERSION=2."
)


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    while True:
        if isinstance(model, DistributedDataParallel | DataParallel):
            model = model.module
        elif COMPILED in model._modules:
            model = model.get_submodule(COMPILED)
        else:
            return model


def scaler_state(scaler: Any) -> dict[str, Any]:
    """A torch GradScaler's numbers, under the names that all backends share."""
    state = scaler.state_dict() if scaler is not None else {}
    return {sections.LOSS_SCALE: sections.loss_scale_of_torch(state)} if state else {}


def load_scaler_state(scaler: Any, saved: dict[str, Any] | None) -> None:
    if saved and scaler is not None and scaler.is_enabled():
        scaler.load_state_dict(scaler.state_dict() | sections.loss_scale_for_torch(saved))


class TorchJob(Job):
    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduler: Any, scaler: Any) -> None:
        super().__init__(unwrap(model), scheduler)
        while type(optimizer).__module__.startswith("accelerate."):
            optimizer = optimizer.optimizer
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise OptionError(f"Expected a torch optimizer, got a {type(optimizer).__name__}.")
        if optimizer is not None:
            refuse_wrapper(optimizer)
        self.optimizer: Any = optimizer
        self.scaler = scaler
        self._wrapped = model
        self._sharded = False
        for module in self.module.modules():
            if isinstance(module, FullyShardedDataParallel):
                raise UnsupportedError(FSDP1_REFUSAL)
            if isinstance(module, FSDPModule):
                # After a forward pass with no backward, a module shows gathered copies in place of its shards.
                module.reshard()
                self._sharded = True

    def layout(self) -> dict[str, str]:
        several = dist.is_initialized() and dist.get_world_size() > 1
        layout = {"backend": "FSDP2" if self._sharded else "DDP" if several else "one process"}
        return layout | ({"model_parallel": f"TP{self._peers[1]}"} if self._peers[1] > 1 else {})

    @property
    def shards_parameters(self) -> bool:
        return self._sharded

    @property
    def device(self) -> torch.device:
        meshes = (tensor.device_mesh for _, tensor in self.named if isinstance(tensor, DTensor))
        mesh = next(meshes, None)
        # Under CPU offload, only the mesh knows where the work is done.
        if mesh is not None and mesh.device_type != "cpu":
            return torch.device(mesh.device_type, torch.accelerator.current_device_index())
        return super().device

    def process_groups(self) -> list[dist.ProcessGroup]:
        tensors = (tensor for _, tensor in self.named)
        return process_groups.of_model(self._wrapped, tensors, hand_split=self._split_group is not None)

    def param_groups(self) -> list[dict[str, Any]] | None:
        return None if self.optimizer is None else self.optimizer.param_groups

    def find_flat_params(self) -> list[FlatParameter]:
        return [
            FlatParameter(param, self.optimizer, group, [param], [Run.whole(self.cut_of(param))])
            for group in self.param_groups() or []
            for param in group["params"]
        ]

    def cut(self, name: str, tensor: torch.Tensor) -> Cut:
        if hasattr(tensor, "_st_info"):
            raise UnsupportedError(
                f"Cannot store {name}: DDP hides how it is split. Use FSDP2 over tensor parallelism."
            )
        declared = self._rules.get(id(tensor))
        if isinstance(tensor, DTensor):
            if declared:
                raise UnsupportedError(f"{name} is a DTensor, which says how it is split. Take its Split away.")
            return dtensors.cut(name, tensor, self._sharded)
        return splits.cut(name, tensor, tuple(tensor.shape), declared, self._split_group)

    @cached_property
    def _rules(self) -> dict[int, splits.Split]:
        rules = splits.rules_of(self.module)
        if self._split_group and self._split_group.size > 1:
            splits.refuse_unmarked_biases(self.module, rules)
        return rules

    @cached_property
    def _split_group(self) -> splits.Place | None:
        return splits.place_of(self.module)

    @cached_property
    def _peers(self) -> tuple[int, int]:
        """The first of the ranks among which the model is split, and their number."""
        if self._split_group:
            return self._split_group.first, self._split_group.size
        return dtensors.peers((tensor for _, tensor in self.named), self._sharded) or (super().stream(), 1)

    def stream(self) -> int:
        return self._peers[0]

    def small_state(self) -> dict[str, Any]:
        return scaler_state(self.scaler)

    def block_steps(self) -> list[Any]:
        module = weakref.ref(self.module)

        def check(*_: Any) -> None:
            if (alive := module()) is not None:
                check_whole(alive)

        return [] if self.optimizer is None else [self.optimizer.register_step_pre_hook(check)]

    def begin_load(self) -> None:
        self.module.zero_grad()

    def finish_load(self, match: Match) -> None:
        if match.request.optimizer:
            load_scaler_state(self.scaler, match.states.get(sections.LOSS_SCALE))
