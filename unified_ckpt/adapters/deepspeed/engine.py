"""The adapter for an engine: picks the wrapper, and refuses what no adapter covers."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed import get_accelerator

from unified_ckpt.adapters.cuts import Cut, Run, Stepped
from unified_ckpt.adapters.deepspeed import progress, stage0, zero3, zero12
from unified_ckpt.adapters.job import Job
from unified_ckpt.errors import JobStateError, UnsupportedError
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
    def __init__(self, engine: Any, scheduler: Any = None) -> None:
        super().__init__(engine.module, engine.lr_scheduler if scheduler is None else scheduler)
        self.engine = engine
        if feature := _unsupported(engine):
            raise UnsupportedError(f"Unified checkpoints do not support {feature}. Use DeepSpeed's own for this job.")
        self.wrapper = _wrapper_of(engine)

    @staticmethod
    def config_of(engine: Any) -> dict[str, Any]:
        """The config as a dict, although it may have been given as a path."""
        return engine._config._param_dict

    def layout(self) -> dict[str, str]:
        engine = self.engine
        precision = "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "fp32"
        return {"backend": f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}", "precision": precision}

    @property
    def device(self) -> torch.device:
        return torch.device(get_accelerator().current_device_name())

    def step(self) -> int:
        return int(self.engine.global_steps)

    def param_groups(self) -> list[dict[str, Any]] | None:
        optimizer = self.wrapper.optimizer
        return None if optimizer is None else optimizer.param_groups

    def find_stepped(self) -> list[Stepped]:
        return [unit for unit in self.wrapper.stepped(self.cut_of) if unit.params]

    def cut(self, name: str, tensor: torch.Tensor) -> Cut:
        return Cut.whole(name, getattr(tensor, "ds_shape", tensor.shape))

    def resident(self, tensor: Any) -> tuple[Run, torch.Tensor]:
        if zero3.is_sharded(tensor):
            return zero3.shard_run(tensor, self.cuts[id(tensor)]), tensor.ds_tensor
        return super().resident(tensor)

    def check_between_steps(self) -> None:
        super().check_between_steps()
        if progress.is_accumulating(self.engine):
            raise JobStateError(
                "Gradients are half accumulated, and a checkpoint cannot hold them. Save after the engine.step() "
                f"that ends a run of {self.engine.gradient_accumulation_steps()} micro batches."
            )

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
    if engine.pipeline_parallelism:
        return "pipeline parallelism"
    if engine.has_moe_layers:
        return "expert parallelism (MoE and AutoEP)"
    # Ulysses reports its sequence group as the model-parallel one, but splits no parameter.
    if engine.autotp_size() > 1 or engine.mp_world_size > engine.sequence_parallel_size:
        return "tensor parallelism"
    if any(
        getattr(offload, "device", None) == "nvme"
        for offload in (engine.zero_offload_optimizer(), engine.zero_offload_param())
    ):
        return "NVMe offload"
    return None
