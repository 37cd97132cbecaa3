"""Where an engine is: between steps or not, its counters and its loss scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.runtime.activation_checkpointing.checkpointing import get_cuda_rng_tracker

from unified_ckpt.adapters import scalers
from unified_ckpt.adapters.deepspeed import releases
from unified_ckpt.adapters.model_record import check_whole
from unified_ckpt.conventions import sections
from unified_ckpt.source import Match

_ACCUMULATING = "_unified_accumulating"


def _backward(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    setattr(engine, _ACCUMULATING, True)
    return original(engine, *args, **kwargs)


def _take_step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    check_whole(engine.module)
    result = original(engine, *args, **kwargs)
    setattr(engine, _ACCUMULATING, False)
    return result


# `micro_steps` cannot tell whether gradients are pending: under Accelerate it counts whole steps.
STEP_WATCHERS: list[Any] = [
    (DeepSpeedEngine, releases.BACKWARD, _backward),
    (DeepSpeedEngine, "_take_model_step", _take_step),
]


def is_accumulating(engine: Any) -> bool:
    counted = releases.counts_micro_steps(engine) and engine.micro_steps % engine.gradient_accumulation_steps() != 0
    return vars(engine).get(_ACCUMULATING, counted)


def restart_accumulation(engine: Any) -> None:
    engine.zero_grad()
    engine.micro_steps = engine._unmanaged_backward_count = 0
    engine.losses = None
    vars(engine).pop(_ACCUMULATING, None)


def capture(engine: Any) -> dict[str, Any]:
    counters = {name: getattr(engine, name) for name in ("global_steps", "global_samples", "skipped_steps")}
    if engine.pipeline_parallelism:
        counters["micro_offset"] = engine.module.micro_offset  # `seed_layers` draws its seeds from it
    states = {sections.ENGINE: counters | {name: part.state_dict() for name, part in _data_schedules(engine).items()}}
    # The generators of dropout inside Megatron-style layers.
    if tracked := get_cuda_rng_tracker().get_states():
        states["rng/tracker"] = tracked
    if scaler := _dynamic_scaler(engine):
        return states | {sections.LOSS_SCALE: sections.loss_scale_of_deepspeed(vars(scaler))}
    return states | scalers.capture(releases.autocast_scaler(engine))


def restore(engine: Any, match: Match) -> None:
    catalog, request = match.source.catalog, match.request
    engine.loaded_checkpoint_dp_world_size = catalog.world_size
    engine.loaded_checkpoint_mp_world_size = engine.mp_world_size
    if request.optimizer and (saved := match.states.get(sections.LOSS_SCALE)):
        scalers.restore(releases.autocast_scaler(engine), match.states)
        if scaler := _dynamic_scaler(engine):
            scaler.cur_scale = saved["scale"]
            scaler.cur_iter, scaler.last_overflow_iter = saved["good_steps"], -1
            for name in saved.keys() & sections.SCALER_PROGRESS:
                setattr(scaler, name, saved[name])
    if request.rng and match.same_ranks and "rng/tracker" in match.states:
        get_cuda_rng_tracker().set_states(match.states["rng/tracker"])
    if request.progress:
        counters = match.states.get(sections.ENGINE, {})
        engine.global_steps = counters.get("global_steps", catalog.step or 0)
        engine.global_samples = counters.get("global_samples", engine.global_steps * engine.train_batch_size())
        engine.skipped_steps = counters.get("skipped_steps", 0)
        if engine.pipeline_parallelism:
            engine.module.micro_offset = counters.get("micro_offset", engine.global_steps * engine.micro_batches)
        for name, part in _data_schedules(engine).items():
            if counters.get(name) is not None:
                part.load_state_dict(counters[name])


def _data_schedules(engine: Any) -> dict[str, Any]:
    parts = {}
    if engine.random_ltd_enabled():
        parts["random_ltd"] = engine.random_ltd_scheduler
    if engine.training_dataloader is not None and engine.curriculum_learning_enabled():
        parts["data_sampler"] = engine.training_dataloader.data_sampler
    return parts


def _dynamic_scaler(engine: Any) -> Any:
    scaler = releases.loss_scaler(engine.optimizer)
    return scaler if getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False) else None
