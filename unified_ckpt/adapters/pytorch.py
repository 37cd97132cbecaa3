"""Plain PyTorch: one process, DDP, FSDP2 and HSDP."""

from __future__ import annotations

import weakref
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from unified_ckpt.adapters import dtensors, process_groups, scalers, splits
from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.model_record import check_whole
from unified_ckpt.adapters.optimizers import nested
from unified_ckpt.adapters.sharding import Cut, FlatParameter
from unified_ckpt.conventions.wrappers import COMPILED, plain_name
from unified_ckpt.errors import OptionError, UnsupportedError
from unified_ckpt.fragment import Catalog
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


def _is_optimizer(thing: object) -> bool:
    """Some wrappers, such as schedule-free's, do not derive from torch's class."""
    return all(hasattr(thing, name) for name in ("param_groups", "step", "state_dict", "load_state_dict"))


class TorchJob(Job):
    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduler: Any, scaler: Any) -> None:
        super().__init__(unwrap(model), scheduler)
        while type(optimizer).__module__.startswith("accelerate."):
            optimizer = optimizer.optimizer
        if optimizer is not None and not _is_optimizer(optimizer):
            raise OptionError(f"Expected a torch optimizer, got a {type(optimizer).__name__}.")
        self._optimizer = optimizer
        self.scaler = scaler
        self._wrapped = model
        self._sharded = False
        # The paths of the children that DDP wraps, as in a container of several models.
        self._in_ddp: list[str] = []
        for path, module in self.module.named_modules(remove_duplicate=False):
            if isinstance(module, DistributedDataParallel | DataParallel):
                self._in_ddp.append(plain_name(path))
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

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    def find_flat_params(self) -> list[FlatParameter]:
        if self.optimizer is None:
            return []
        stepped = list(nested.stepped_parameters(self.optimizer))
        self._name_the_rest([each.param for each in stepped])
        found = []
        for param, optimizer, group, here in stepped:
            flat_param = FlatParameter.of(param, self.cut_of(param), optimizer, group)
            found.append(flat_param if here else replace(flat_param, runs=[]))
        # Where layers take turns, those that have left the groups may keep their state.
        listed = {id(each.param) for each in stepped}
        no_group: dict[str, Any] = {}
        for param, state in getattr(self.optimizer, "state", {}).items():
            if state and id(param) in self.cuts and id(param) not in listed:
                found.append(FlatParameter.of(param, self.cut_of(param), self.optimizer, no_group))
        return found

    def _name_the_rest(self, params: list[torch.Tensor]) -> None:
        """Name the stepped parameters that are not in the model, such as a loss's temperature, by their order."""
        rest = [param for param in params if id(param) not in self.cuts]
        # FSDP2 replaces all parameters, so this optimizer was built too early. `cut_of` says so.
        if self._sharded and len(rest) == len(params):
            return
        for number, param in enumerate(rest):
            name = f"<parameter {number} outside the model>"
            self._unnamed[name], self.cuts[id(param)] = param, self.cut(name, param)

    def whole_name(self, name: str) -> str:
        # The innermost first, since its path has the outer wrappers in it.
        for path in reversed(self._in_ddp):
            if f"{name}.".startswith(f"{path}.module."):
                name = path + name.removeprefix(f"{path}.module")
        return name

    def describe(self) -> Catalog:
        catalog = super().describe()
        if self._in_ddp:
            tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
            given = [plain_name(name) for name, _ in tensors]
            catalog.former_names = {self.whole_name(name): name for name in given if self.whole_name(name) != name}
        return catalog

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
        return scalers.capture(self.scaler)

    def block_steps(self) -> list[Any]:
        module = weakref.ref(self.module)

        def check(*_: Any) -> None:
            if (alive := module()) is not None:
                check_whole(alive)

        return [] if self.optimizer is None else self.live_optimizer().before_each_step(check)

    def begin_load(self) -> None:
        self.module.zero_grad()

    def finish_load(self, match: Match) -> None:
        if match.request.optimizer:
            scalers.restore(self.scaler, match.states)
