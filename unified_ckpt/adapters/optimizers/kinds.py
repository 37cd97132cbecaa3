"""Which class a live optimizer is, and the form in which that class wants its state."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from unified_ckpt.adapters.sharding import FlatParameter
from unified_ckpt.conventions import optimizers
from unified_ckpt.geometry import Shape


def kind_of(optimizer: Any) -> str:
    """The class that defines the state: one of torch's own if the optimizer builds on it."""
    built_on = (cls for cls in type(optimizer).__mro__ if _is_torch_class(cls))
    cls = next(built_on, type(optimizer))
    return f"{cls.__module__}.{cls.__name__}"


def _is_torch_class(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim.") and cls is not torch.optim.Optimizer


def _counting_kind(optimizer: Any) -> str:
    # DeepSpeed's Muon hands its Adam groups to another optimizer, which counts the steps.
    return kind_of(getattr(optimizer, "aux_optimizer", None) or optimizer)


def counts_once_a_group(optimizer: Any) -> bool:
    return optimizers.counts_once_a_group(_counting_kind(optimizer))


def is_third_party(optimizer: Any) -> bool:
    """Such an optimizer may, as Apex's do, keep `step` among a group's settings."""
    return not _counting_kind(optimizer).startswith(("torch.optim.", "deepspeed."))


def chooses_dtypes(optimizer: Any) -> bool:
    """Whether its state may have other dtypes than `state_dtype` gives."""
    return not type(optimizer).__module__.startswith(("torch.optim.", "deepspeed."))


def state_dtype(optimizer: Any, master: torch.Tensor) -> torch.dtype:
    always_fp32 = getattr(optimizer, "fp32_optimizer_states", False) or _is_bitsandbytes_32bit(optimizer)
    return torch.float32 if always_fp32 else master.dtype


def is_opaque(optimizer: Any) -> bool:
    """Whether its state depends on how parameters are cut, whatever its shapes."""
    return optimizers.is_opaque(kind_of(optimizer)) and not _is_bitsandbytes_32bit(optimizer)


def _is_bitsandbytes_32bit(optimizer: Any) -> bool:
    """One class serves for 8 and 32 bits."""
    return getattr(getattr(optimizer, "args", None), "optim_bits", None) == 32


def step_for(flat_param: FlatParameter, saved: Any) -> Any:
    """The step that another class of optimizer saved, in the form that this one increments."""
    kind = _counting_kind(flat_param.optimizer)
    if not kind.startswith("torch.optim.") or kind.endswith(".SparseAdam"):
        return int(saved)
    wide = torch.get_default_dtype() == torch.float64 and not flat_param.group.get("fused")
    return placed(flat_param, "step", torch.tensor(float(saved), dtype=torch.float64 if wide else torch.float32))


def placed(flat_param: FlatParameter, slot: Any, value: Any) -> Any:
    """A copy of a value of small state, with its tensors where the optimizer wants them.

    Optimizers change these in place, so each stepped tensor needs its own.
    """
    group = flat_param.group
    on_host = slot in ("step", "mu_product") and not (group.get("capturable") or group.get("fused"))
    device = "cpu" if on_host else flat_param.master.device
    if isinstance(value, torch.Tensor):
        # Fused kernels take only this dtype, whatever the job that saved had.
        fused_step = slot == "step" and group.get("fused") and not is_third_party(flat_param.optimizer)
        return value.to(device, torch.float32 if fused_step else value.dtype, copy=True)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), value)


def is_paged(optimizer: Any) -> bool:
    """The paged optimizers of bitsandbytes keep their moments in memory that the driver can move to the host."""
    return getattr(optimizer, "is_paged", False)


def new_state(optimizer: Any, master: torch.Tensor, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Room for a tensor of state."""
    if is_paged(optimizer):
        if shape == master.shape:
            return optimizer.get_state_buffer(master, dtype=dtype)
        if shape == (2, *master.shape):  # AdEMAMix's two averages
            return optimizer._get_state_double_buffer(master, dtype=dtype)
    if shape == master.shape:
        return torch.empty_like(master, dtype=dtype, requires_grad=False)
    return torch.empty(shape, dtype=dtype, device=master.device)
