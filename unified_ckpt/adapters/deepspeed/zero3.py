"""Stage 3: each parameter is cut evenly on its own, and a rank's pieces are joined into sub groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from unified_ckpt.adapters.deepspeed import nvme, releases
from unified_ckpt.adapters.deepspeed.stage0 import CutOf, WithMasters, Wrapper
from unified_ckpt.adapters.sharding import Cut, FlatParameter, Run, StateLayout


def is_sharded(param: Any) -> bool:
    return getattr(param, "ds_tensor", None) is not None


def shard_run(param: Any, cut: Cut, offset: int = 0) -> Run:
    size = param.partition_numel()
    start = min(dist.get_rank(param.ds_process_group) * size, cut.numel)
    return Run(cut, start, min(start + size, cut.numel), offset)


def _drop_secondary_copies(engine: Any) -> None:
    # hpZ keeps a second shard from the last forward pass. DeepSpeed drops it for trained parameters only.
    for param in engine.module.parameters():
        param.ds_secondary_tensor = None


class Stage3(WithMasters):
    def flat_params(self, cut_of: CutOf) -> Iterator[FlatParameter]:
        w = self.wrapper
        for number, (params, master) in enumerate(zip(w.fp16_groups, w.fp32_partitioned_groups_flat)):
            group = self.optimizer.param_groups[w.sub_group_to_group_id[number]]
            if w._swappable_optimizer_subgroup(number):
                flat_param: FlatParameter = nvme.Swapped(w.optimizer_swapper, master, self.optimizer, group, params)
            else:
                flat_param = FlatParameter(master, releases.sub_group_optimizer(w, number), group, params, [])
            flat_param.listed = False
            master, runs, offset = flat_param.master, flat_param.runs, 0
            for param in params:
                run = shard_run(param, cut_of(param), offset)
                if run.start < run.stop:
                    shard = nvme.shard_of(param).detach()
                    # In fp32 the master may be the shard itself.
                    same = shard.data_ptr() == master.data_ptr() + offset * master.itemsize
                    run.working = None if same else shard[: run.stop - run.start]
                    runs.append(run)
                offset += param.partition_numel()
            if group.get("use_muon"):
                flat_param.state_layouts["momentum_buffer"] = StateLayout(
                    runs, master.numel(), w.communication_data_type
                )
            yield flat_param

    def begin_save(self, wait_for_all: Callable[[], None]) -> None:
        # Scripts read these small parameters directly, also after `empty_partition_cache()` and a save.
        if any(param.ds_status is ZeroParamStatus.NOT_AVAILABLE for param in self.wrapper.persistent_parameters):
            wait_for_all()
            self.wrapper.checkpoint_event_prologue()
            self.wrapper.checkpoint_event_epilogue()

    def begin_load(self) -> None:
        super().begin_load()
        # Releases the small parameters that stay gathered between steps.
        self.wrapper.checkpoint_event_prologue()
        nvme.drop_buffers(self.engine.module)

    def finish_load(self) -> None:
        _drop_secondary_copies(self.engine)
        self.wrapper.checkpoint_event_epilogue()


class Stage3Inference(Wrapper):
    def begin_load(self) -> None:
        self.wrapper.partition_all_parameters()
        nvme.drop_buffers(self.engine.module)

    def finish_load(self) -> None:
        _drop_secondary_copies(self.engine)
