"""What differs from DeepSpeed 0.16 to 0.20, and every private name that the adapter relies on."""

from __future__ import annotations

import importlib
from contextlib import suppress
from typing import Any

from deepspeed import DeepSpeedEngine, __version__
from packaging.version import Version

from unified_ckpt.adapters.splits import Split
from unified_ckpt.errors import UnsupportedError

_RELEASE = Version(Version(__version__).base_version)
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_STAGE12 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer"
_FUSED = "deepspeed.runtime.fp16.fused_optimizer:FP16_Optimizer"
_PIPELINE = "deepspeed.runtime.pipe.module:PipelineModule"
_SWAP = "deepspeed.runtime.swap_tensor.optimizer_utils:"
_AUTOEP = "deepspeed.module_inject.auto_ep_layer:AutoEPMoELayer"
_LINKING = " real_dp_process_group _hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state()"
_OFFLOAD_SETS = "_offload_accumulated_param_ids _offload_partition_only_param_ids _offload_unpublished_param_ids"

# From which release on, on what, and the names. The functions below do without a later name where it is absent, so
# this table is what tells an old release from a new one that has renamed it.
REQUIRED_NAMES = [
    (
        "0",
        _ENGINE,
        "save_checkpoint(save_dir,tag,client_state,save_latest,exclude_frozen_parameters) load_checkpoint(load_dir,tag,"
        "load_module_strict,load_optimizer_states,load_lr_scheduler_states,load_module_only,custom_load_fn) "
        "_take_model_step() _config _is_gradient_accumulation_boundary micro_steps losses global_steps "
        "global_samples skipped_steps basic_optimizer has_moe_layers mp_world_size seq_data_parallel_group",
    ),
    (
        "0",
        _STAGE12,
        "bit16_groups bit16_groups_flat round_robin_bit16_groups single_partition_of_fp32_groups averaged_gradients "
        "micro_step_id cpu_offload gradient_accumulation_dtype loss_scaler reset_cpu_buffers()" + _LINKING,
    ),
    (
        "0",
        "deepspeed.runtime.bf16_optimizer:BF16_Optimizer",
        "bf16_groups bf16_groups_flat fp32_groups_flat_partition clear_lp_grads() clear_hp_grads()" + _LINKING,
    ),
    (
        "0",
        _STAGE3,
        "fp16_groups fp32_partitioned_groups_flat sub_group_to_group_id optimizer_swapper loss_scaler offloaded_states "
        "_swappable_optimizer_subgroup() checkpoint_event_prologue() checkpoint_event_epilogue() "
        "persistent_parameters",
    ),
    (
        "0",
        "deepspeed.runtime.zero.partition_parameters:Init",
        "ds_tensor ds_shape ds_process_group ds_secondary_tensor partition_numel final_location nvme_swapper",
    ),
    ("0", "deepspeed.runtime.config:DeepSpeedConfig", "_param_dict"),
    ("0", _UNFUSED, "fp16_groups fp32_groups"),
    ("0", _FUSED, "fp16_groups fp32_groups_flat"),
    ("0", "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler", "cur_scale cur_iter last_overflow_iter dynamic"),
    ("0", _PIPELINE, "_layer_specs tied_modules tied_weight_attrs micro_offset parts stage_owner()"),
    ("0", "deepspeed.moe.layer:MoE", "deepspeed_moe num_local_experts enable_expert_tensor_parallelism"),
    ("0", _SWAP + "OptimizerSwapper", "swap_params_info _io_aligned_numel()"),
    ("0", _SWAP + "OptimizerStateSwapInfo", "tensors swap_folder has_state_tensors add_state_tensors()"),
    ("0.16.9", _SWAP + "SwapTensorContext", "compute_tensor"),
    ("0.16.9", _ENGINE, "_backward_epilogue() autotp_size()"),
    ("0.16.9", "deepspeed.module_inject.layers:TensorParallel_Layer", "tp_index tp_world_size"),
    ("0.17.6", _STAGE12, "all_grad_tensors torch_autocast_gradscaler"),
    ("0.18", _ENGINE, "torch_autocast_z0_gradscaler"),
    ("0.18.9", _UNFUSED, "loss_scale_config"),
    ("0.18.9", _FUSED, "loss_scale_config"),
    ("0.19.9", _ENGINE, "managed_gradient_accumulation() _unmanaged_backward_count"),
    ("0.19.9", _STAGE12, "round_robin_bit16_offsets _muon_pending_momentum _release_preflattened_grad_buffers()"),
    ("0.19.9", _AUTOEP, "__init__(spec,source_module) ep_rank num_local_experts router experts"),
    ("0.20.3", _STAGE12, _OFFLOAD_SETS),
    ("0.20.3", _STAGE3, "_sub_group_optimizer()"),
]


def _optional(place: str) -> Any:
    module, name = place.split(":")
    with suppress(ImportError):
        return getattr(importlib.import_module(module), name, None)
    return None


AutoEPLayer = _optional(_AUTOEP)
# Every backward pass goes through it. Later releases also allow `loss.backward()`, which skips `backward`.
BACKWARD = "_backward_epilogue" if hasattr(DeepSpeedEngine, "_backward_epilogue") else "backward"
_MAPS_SPLITS = _optional("deepspeed.checkpoint.affine:ParamAffineMap") is not None


def _ask(engine: Any, method: str, default: Any) -> Any:
    # Not `getattr` on the engine, which would go on to look in the user's model.
    return getattr(engine, method)() if hasattr(type(engine), method) else default


def unsupported(engine: Any) -> str | None:
    """Features that keep state out of reach, and that only some releases have."""
    optimizer = type(engine.basic_optimizer)
    if _ask(engine, "amp_enabled", False):
        return "Apex AMP"
    if optimizer.__module__.startswith("deepspeed.runtime.fp16.onebit"):
        return optimizer.__name__
    if vars(engine).get("quantizer"):
        return "quantization during training (MoQ)"
    # Its C++ side keeps gathered weights from an evaluation until the next step, and has no call that drops them.
    if _ask(engine, "is_deepcompile_enabled", False) and engine.zero_optimization_partition_weights():
        return "DeepCompile with ZeRO-3, which would go on computing with the weights from before a load"
    return None


def refuse_too_old(engine: Any) -> None:
    wrapper = engine.optimizer
    stage2 = engine.zero_optimization_stage() == 2 and not getattr(wrapper, "cpu_offload", True)
    autoep = AutoEPLayer and any(isinstance(layer, AutoEPLayer) for layer in engine.module.modules())
    # A resume on fewer ranks raises the accumulation by itself, and would go wrong without a word.
    drops = Version("0.17.6") <= _RELEASE and stage2 and engine.gradient_accumulation_steps() > 1
    for used, feature, first in (
        (getattr(wrapper, "swap_optimizer", False), "optimizer state on NVMe", "0.16.9"),
        (drops, "gradient accumulation in ZeRO-2, where this release keeps only the last micro batch", "0.18.3"),
        ("Muon" in type(engine.basic_optimizer).__name__, "Muon", "0.19.9"),
        (autoep, "AutoEP", "0.19.9"),
    ):
        if used and Version(first) > _RELEASE:
            raise UnsupportedError(
                f"With DeepSpeed {_RELEASE}, unified checkpoints do not support {feature}. Upgrade to {first} or later."
            )


def autotp_size(engine: Any) -> int:
    return _ask(engine, "autotp_size", 1)


def counts_micro_steps(engine: Any) -> bool:
    return engine._is_gradient_accumulation_boundary is None and _ask(engine, "managed_gradient_accumulation", True)


def loss_scaler(wrapper: Any) -> Any:
    """The two stage 0 wrappers used to hold the scale themselves."""
    return getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)


def autocast_scaler(engine: Any) -> Any:
    unsharded = vars(engine).get("torch_autocast_z0_gradscaler")
    return unsharded or getattr(engine.optimizer, "torch_autocast_gradscaler", None)


def flat_offsets(wrapper: Any) -> list[list[int]] | None:
    """None where there is no `parameter_alignment`, and so a group's parameters lie end to end."""
    return getattr(wrapper, "round_robin_bit16_offsets", None)


def drop_pending_gradients(wrapper: Any) -> None:
    """What stages 1 and 2 have come to keep between micro batches, beside `averaged_gradients`."""
    if hasattr(wrapper, "_release_preflattened_grad_buffers"):
        wrapper._release_preflattened_grad_buffers()
    wrapper.all_grad_tensors, wrapper._muon_pending_momentum = {}, {}
    for name in _OFFLOAD_SETS.split():
        getattr(wrapper, name, set()).clear()


def sub_group_optimizer(wrapper: Any, number: int) -> Any:
    if hasattr(wrapper, "_sub_group_optimizer"):
        return wrapper._sub_group_optimizer(number)
    stays_on_device = wrapper.offload_optimizer and wrapper.subgroup_to_device[number] != "cpu"
    return wrapper.backup_optimizer if stays_on_device else wrapper.optimizer


def unmapped_split(layer: Any, tensor: Any) -> Split | None:
    """Before AutoTP described its shards: how its two plain layers cut. Shares that are not equal fail to agree."""
    if _MAPS_SPLITS:
        return None
    by_class = {"LinearLayer": Split(0), "LinearAllreduce": Split(1) if tensor is layer.weight else Split()}
    return by_class.get(type(layer).__name__)
