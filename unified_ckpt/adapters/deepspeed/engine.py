"""The adapter for an engine: picks the wrapper, and refuses what no adapter covers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from deepspeed import get_accelerator
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size

from unified_ckpt.adapters.deepspeed import nvme, pipeline, process_groups, progress, releases, stage0, zero3, zero12
from unified_ckpt.adapters.deepspeed.experts import Experts
from unified_ckpt.adapters.deepspeed.tensor_parallel import TensorParallel
from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.sharding import Cut, FlatParameter, Run
from unified_ckpt.errors import JobStateError, UnsupportedError, log
from unified_ckpt.source import Match

# By exact class: the subclasses (ZenFlow, SuperOffload, Reflow) keep state in other places.
_WRAPPERS: dict[str, type[stage0.Wrapper]] = {
    "NoneType": stage0.Wrapper,
    "FP16_UnfusedOptimizer": stage0.Unfused,
    "FP16_Optimizer": stage0.Fused,
    "BF16_Optimizer": zero12.BF16,
    "DeepSpeedZeroOptimizer": zero12.Stage12,
    "DeepSpeedZeroOptimizer_Stage3": zero3.Stage3,
    "DeepSpeedZeRoOffload": zero3.Stage3Inference,
}


class EngineJob(Job):
    """With `as_of_last_step`, a save in mid-accumulation warns and leaves the gradients out, and is not refused."""

    def __init__(self, engine: Any, scheduler: Any = None, *, as_of_last_step: bool = False) -> None:
        super().__init__(engine.module, engine.lr_scheduler if scheduler is None else scheduler)
        self.engine = engine
        self._as_of_last_step = as_of_last_step
        if feature := _unsupported(engine):
            raise UnsupportedError(f"Unified checkpoints do not support {feature}. Use DeepSpeed's own for this job.")
        releases.refuse_too_old(engine)
        self.wrapper = _wrapper_of(engine)
        self.experts = Experts(engine)
        self.splits = TensorParallel(engine, self.experts.unsplit)

    @staticmethod
    def config_of(engine: Any) -> dict[str, Any]:
        """The config as a dict, although it may have been given as a path."""
        return engine._config._param_dict

    def layout(self) -> dict[str, str]:
        engine = self.engine
        precision = "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "fp32"
        layout = {"backend": f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}", "precision": precision}
        kinds = [self.splits.label, pipeline.label(engine), self.experts.label]
        return layout | ({"model_parallel": " ".join(filter(None, kinds))} if any(kinds) else {})

    @property
    def shards_parameters(self) -> bool:
        return self.engine.zero_optimization_partition_weights()

    def stream(self) -> int:
        if self.splits.label or self.engine.pipeline_parallelism:
            return torch.distributed.get_rank(self.engine.seq_data_parallel_group)
        return super().stream()

    @property
    def device(self) -> torch.device:
        return torch.device(get_accelerator().current_device_name())

    def process_groups(self) -> list[torch.distributed.ProcessGroup]:
        return process_groups.of_engine(self.engine)

    def step(self) -> int:
        return int(self.engine.global_steps)

    @property
    def optimizer(self) -> Any:
        return self.wrapper.optimizer

    def find_flat_params(self) -> list[FlatParameter]:
        return [flat_param for flat_param in self.wrapper.flat_params(self.cut_of) if flat_param.params]

    @cached_property
    def named(self) -> list[tuple[str, torch.Tensor]]:
        named = super().named
        return pipeline.with_untied_copies(self.module, named) if self.engine.pipeline_parallelism else named

    def whole_name(self, name: str) -> str:
        return self.experts.whole_name(name)

    def cut(self, name: str, tensor: torch.Tensor) -> Cut:
        shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
        return self.experts.cut(tensor, shape) or self.splits.cut(name, tensor, shape)

    def resident(self, tensor: Any) -> tuple[Run, torch.Tensor]:
        if zero3.is_sharded(tensor):
            return zero3.shard_run(tensor, self.cuts[id(tensor)]), nvme.shard_of(tensor)
        return super().resident(tensor)

    def check_between_steps(self) -> None:
        super().check_between_steps()
        if not progress.is_accumulating(self.engine):
            return
        advice = (
            "Save after the engine.step() that ends a run of "
            f"{self.engine.gradient_accumulation_steps()} micro batches."
        )
        if not self._as_of_last_step:
            raise JobStateError(f"Gradients are half accumulated, and a checkpoint cannot hold them. {advice}")
        if torch.distributed.get_rank() == 0:
            log.warning(
                f"Gradients are half accumulated, so the checkpoint holds the job as of step {self.step()}. "
                f"A resume does not get the gradients of the micro batches since then. {advice}"
            )

    def begin_save(self, wait_for_all: Callable[[], None]) -> None:
        self.wrapper.begin_save(wait_for_all)

    def small_state(self) -> dict[str, Any]:
        return progress.capture(self.engine)

    def begin_load(self) -> None:
        progress.restart_accumulation(self.engine)
        self.wrapper.begin_load()

    def finish_load(self, match: Match) -> None:
        self.wrapper.finish_load()
        progress.restore(self.engine, match)


def _wrapper_of(engine: Any) -> stage0.Wrapper:
    wrapper = engine.optimizer
    if getattr(wrapper, "offloaded_states", None):
        raise JobStateError("The engine's state is offloaded. Call engine.reload_states() first.")
    # With no optimizer, a bf16 engine still gets a wrapper, around a stand-in.
    if not getattr(wrapper, "using_real_optimizer", True):
        return stage0.Wrapper(engine)
    if type(wrapper).__name__ in _WRAPPERS:
        return _WRAPPERS[type(wrapper).__name__](engine)
    if wrapper is engine.basic_optimizer:
        return stage0.Bare(engine)
    raise UnsupportedError(f"Unified checkpoints do not support DeepSpeed's {type(wrapper).__name__}.")


def _unsupported(engine: Any) -> str | None:
    stages = bwc_pipeline_parallel_world_size(engine.mpu)
    if type(engine.module).__name__ == "DualPipeVModule":
        return "DualPipeV"
    if stages > 1 and not engine.pipeline_parallelism:
        return "pipeline stages outside a PipelineModule, whose names do not say which layer they hold"
    if engine.pipeline_parallelism and releases.autotp_size(engine) > 1:
        return "AutoTP inside a PipelineModule"
    return releases.unsupported(engine)
