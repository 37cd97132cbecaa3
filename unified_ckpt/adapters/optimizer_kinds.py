"""Which class a live optimizer is, and the form in which that class wants its state."""

from __future__ import annotations

from typing import Any

import torch

from unified_ckpt.conventions import optimizers
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.geometry import Shape


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    """The class that defines the state: one of torch's own if the optimizer builds on it."""
    built_on = (cls for cls in type(optimizer).__mro__ if _is_torch_class(cls))
    cls = next(built_on, type(optimizer))
    return f"{cls.__module__}.{cls.__name__}"


def _is_torch_class(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim.") and cls is not torch.optim.Optimizer


def refuse_wrapper(optimizer: torch.optim.Optimizer) -> None:
    """Such as Lookahead, SAM and ZeroRedundancyOptimizer. Muon's helper shares its state, and does not count."""
    inner = (value for key, value in vars(optimizer).items() if key != "aux_optimizer")
    name = type(optimizer).__name__
    if name == "LayerWiseDummyOptimizer" or any(isinstance(value, torch.optim.Optimizer) for value in inner):
        raise UnsupportedError(f"{name} keeps its state in other optimizers, out of reach.")


def _counter(optimizer: torch.optim.Optimizer) -> str:
    # DeepSpeed's Muon hands its Adam groups to another optimizer.
    return kind_of(getattr(optimizer, "aux_optimizer", None) or optimizer)


def counts_once_a_group(optimizer: torch.optim.Optimizer) -> bool:
    return optimizers.counts_once_a_group(_counter(optimizer))


def is_third_party(optimizer: torch.optim.Optimizer) -> bool:
    """Such an optimizer may choose its own state dtypes or, as Apex's do, keep `step` among a group's settings."""
    return not _counter(optimizer).startswith(("torch.optim.", "deepspeed."))


def step_for(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], master: torch.Tensor, saved: Any, same_kind: bool
) -> Any:
    """The step in the form that this optimizer increments."""
    counter = _counter(optimizer)
    if counter.startswith("torch.optim."):
        device = master.device if group.get("fused") or group.get("capturable") else "cpu"
        return torch.tensor(float(saved), dtype=torch.float32, device=device)
    if same_kind and isinstance(saved, torch.Tensor) and not counter.startswith("deepspeed."):
        return saved.clone()
    return int(saved)


def state_dtype(optimizer: torch.optim.Optimizer, master: torch.Tensor) -> torch.dtype:
    return torch.float32 if getattr(optimizer, "fp32_optimizer_states", False) else master.dtype


def new_state(optimizer: Any, master: torch.Tensor, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Room for a tensor of state that is stored as it is."""
    # The paged optimizers of bitsandbytes keep their moments in memory that the driver can move to the host.
    if getattr(optimizer, "is_paged", False):
        if shape == master.shape:
            return optimizer.get_state_buffer(master, dtype=dtype)
        if shape == (2, *master.shape):  # AdEMAMix's two averages
            return optimizer._get_state_double_buffer(master, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=master.device)
