"""Stages 1 and 2, and BF16_Optimizer: each group is one flat tensor, cut evenly among its ranks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from unified_ckpt.adapters.deepspeed import releases
from unified_ckpt.adapters.deepspeed.stage0 import CutOf, WithMasters, end_to_end
from unified_ckpt.adapters.sharding import FlatParameter, Run, StateLayout, window_runs


class _Group(NamedTuple):
    params: list[torch.Tensor]
    in_flat_order: list[torch.Tensor]
    offsets: list[int]
    master: torch.Tensor
    # All ranks' shares in training precision. The parameters are views of it.
    flat: torch.Tensor


class _EvenlyCut(WithMasters):
    @abstractmethod
    def groups(self) -> Iterator[_Group]: ...

    def muon_layout(self, flat_param: FlatParameter) -> StateLayout:
        return StateLayout(flat_param.runs, flat_param.master.numel(), flat_param.master.dtype)

    def flat_params(self, cut_of: CutOf) -> Iterator[FlatParameter]:
        for group, settings, ranks in zip(
            self.groups(), self.optimizer.param_groups, self.wrapper.real_dp_process_group
        ):
            size = group.master.numel()
            cuts = [cut_of(param) for param in group.in_flat_order]
            runs = window_runs(cuts, group.offsets, group.in_flat_order, dist.get_rank(ranks) * size, size)
            flat_param = FlatParameter(group.master, self.optimizer, settings, group.params, runs)
            if settings.get("use_muon"):
                flat_param.state_layouts["momentum_buffer"] = self.muon_layout(flat_param)
            yield flat_param

    def finish_load(self) -> None:
        # Not `update_lp_params`: it would overwrite weights that were saved apart from their masters.
        for group, ranks in zip(self.groups(), self.wrapper.real_dp_process_group):
            flat = group.flat.detach()
            shares = flat.split(group.master.numel())
            if not flat.is_cpu:
                dist.all_gather_into_tensor(flat, shares[dist.get_rank(ranks)], ranks)
                continue
            # gloo's all-gather would allocate a second copy of the model.
            for rank, share in zip(dist.get_process_group_ranks(ranks or dist.group.WORLD), shares):
                dist.broadcast(share, rank, ranks)
        self.wrapper._hp_optimizer_states_linked = False
        if any(self.optimizer.state.values()):
            self.wrapper._lazy_init_hp_params_optimizer_state()


class Stage12(_EvenlyCut):
    def groups(self) -> Iterator[_Group]:
        # DeepSpeed's own `_hp_mapping` ignores round-robin order, and is wrong under it.
        w = self.wrapper
        offsets = releases.flat_offsets(w) or map(end_to_end, w.round_robin_bit16_groups)
        lists = w.round_robin_bit16_groups, offsets, w.single_partition_of_fp32_groups
        return map(_Group, w.bit16_groups, *lists, w.bit16_groups_flat)

    def muon_layout(self, flat_param: FlatParameter) -> StateLayout:
        if self.wrapper.cpu_offload:
            return super().muon_layout(flat_param)
        # Muon works on whole matrices, so a rank keeps all the momentum of each one that it has a part of.
        runs, used = [], 0
        for run in flat_param.runs:
            runs.append(Run.whole(run.cut, used))
            used += run.cut.numel
        return StateLayout(runs, used, self.wrapper.gradient_accumulation_dtype)

    def begin_load(self) -> None:
        super().begin_load()
        w = self.wrapper
        releases.drop_pending_gradients(w)
        w.averaged_gradients, w.micro_step_id = {}, -1
        if w.cpu_offload:
            w.reset_cpu_buffers()


class BF16(_EvenlyCut):
    def groups(self) -> Iterator[_Group]:
        w = self.wrapper
        for params, master, flat in zip(w.bf16_groups, w.fp32_groups_flat_partition, w.bf16_groups_flat):
            yield _Group(params, params, end_to_end(params), master, flat)

    def begin_load(self) -> None:
        self.wrapper.clear_lp_grads()
        self.wrapper.clear_hp_grads()
