"""Any checkpoint as the files that stock DeepSpeed reads with `load_universal`.

`ds_to_universal` writes one variant of the format for stages 1 and 2, and another for stage 3. Up to DeepSpeed 0.20.3
a stage reads only its own variant, and one folder may hold both. Later releases read either at any stage, and refuse
a folder with both.
"""

from __future__ import annotations

import copyreg
from enum import Flag, auto
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version

from unified_ckpt.conventions import sections
from unified_ckpt.errors import UnsupportedError, log, some
from unified_ckpt.exporters.optimizer_file import state_by_name
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.format.torch_file import Streamed, TorchFile
from unified_ckpt.fragment import Catalog, Key, OptimizerInfo
from unified_ckpt.source import Source
from unified_ckpt.storage import check_name

# A section by which an importer adds to the files: "model_file" has entries for that, and "tensors" some by name.
ADDITIONS = "universal"
# DeepSpeed compares this with 0.3.17 and nothing else.
_RELEASE = "0.20.0"


class Variant(Flag):
    STAGES_1_AND_2 = auto()
    STAGE_3 = auto()


def variant_for(zero_stage: int | None) -> Variant:
    """What a job at this stage reads. With no stage given, what the installed DeepSpeed reads at any."""
    if zero_stage is None and Version(version("deepspeed")).release < (0, 20, 4):
        return Variant.STAGES_1_AND_2 | Variant.STAGE_3
    return Variant.STAGE_3 if zero_stage == 3 else Variant.STAGES_1_AND_2


class _Scaler:
    """Pickled under the name of DeepSpeed's class, which is not imported here."""

    def __reduce__(self) -> Any:
        return copyreg._reconstructor, (_Scaler, object, None), vars(self)  # type: ignore[attr-defined]


class _File(TorchFile):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        # Protocol 2 has no lengths that the change would upset.
        theirs = b"cdeepspeed.runtime.fp16.loss_scaler\nDynamicLossScaler\n"
        self._pickled = self._pickled.replace(f"c{__name__}\n_Scaler\n".encode(), theirs)


def universal_outputs(source: Source, variant: Variant) -> list[Output]:
    """The files of one tag. The one without which nothing loads comes last."""
    catalog, states = source.catalog, source.states()
    additions = states.get(ADDITIONS, {})
    trained = [name for name, info in catalog.weights().items() if info.role == "parameter"]
    optimizer = source.optimizer or OptimizerInfo(groups=[{"params": trained}])
    if optimizer.opaque_names:
        raise UnsupportedError(
            f"The universal format holds elementwise state only, and that of {some(optimizer.opaque_names)} is not."
        )
    if optimizer.shared:
        raise UnsupportedError(f"The universal format has no place for the optimizer's {some(optimizer.shared)}.")
    state = state_by_name(catalog, optimizer)

    files: dict[str, Any] = {}
    for name in optimizer.group_of():
        labels = additions.get("tensors", {}).get(name, {})
        files |= _parameter_files(catalog, name, state.get(name, {}), labels, variant)
    files |= _model_files(_model_state(catalog, optimizer, states) | additions.get("model_file", {}), variant)
    files["zero/optimizer_state.pt"] = _optimizer_state(optimizer, state, variant) | _loss_scaler(states)
    return [Output.of_torch_file(name, _File(content)) for name, content in files.items()]


def _parameter_files(
    catalog: Catalog, name: str, state: dict[str, Any], labels: dict[str, Any], variant: Variant
) -> dict[str, Any]:
    """One parameter's folder. `labels` tell a tensor-parallel job how to cut its tensors."""
    files: dict[str, Any] = {}
    for slot, value in {"fp32": Key(name), **state}.items():
        file = check_name(f"zero/{name}/{slot}.pt", "parameter name")
        if isinstance(value, Key):
            tensor = Streamed(catalog.tensors[value].shape, torch.float32, value)
            files[file] = {"param": tensor, **labels} if Variant.STAGES_1_AND_2 in variant else tensor
        elif slot != "step":
            raise UnsupportedError(f"The universal format has no place for {slot} of {name}.")
        elif Variant.STAGES_1_AND_2 in variant:
            # It may be handed on as it is. torch's optimizers need a tensor, and DeepSpeed's take one.
            files[file] = torch.as_tensor(value, dtype=torch.float32, device="cpu")
    return files


def _model_files(model: dict[str, Any], variant: Variant) -> dict[str, Any]:
    stage3_file = "zero_pp_rank_0_mp_rank_00_model_states.pt"
    if Variant.STAGES_1_AND_2 not in variant:
        # As the only rank of such a job. The frozen weights are whole in "module", so none has fragments.
        fragmented: dict[str, Any] | None = None if model["frozen_param_shapes"] is None else {}
        return {stage3_file: model | {"dp_world_size": 1, "frozen_param_shapes": fragmented}}
    files = {"mp_rank_00_model_states.pt": model}
    if Variant.STAGE_3 in variant:
        # The frozen weights need not be stored twice: stage 3 takes only the buffers and the counters.
        files[stage3_file] = model | {"module": {name: model["module"][name] for name in model["buffer_names"]}}
    return files


def _model_state(catalog: Catalog, optimizer: OptimizerInfo, states: dict[str, Any]) -> dict[str, Any]:
    weights, trained = catalog.weights(), optimizer.group_of()
    module = _module_state(catalog, optimizer, states)
    buffers = {name for name, info in weights.items() if info.role == "buffer"}
    frozen = {name: info.shape for name, info in weights.items() if name not in trained and name not in buffers}
    if frozen:
        log.warning("DeepSpeed's universal loader does not read frozen weights: load %s into the model.", some(frozen))
    client_state = states.get(sections.CLIENT_STATE, {})
    return {
        "module": module,
        "buffer_names": [name for name in module if catalog.aliases.get(name, name) in buffers],
        "optimizer": None,
        "param_shapes": [
            {name: torch.Size(weights[name].shape) for name in group["params"]} for group in optimizer.groups
        ],
        "frozen_param_shapes": None if catalog.omitted else frozen,
        "shared_params": catalog.aliases,
        "lr_scheduler": states.get(sections.SCHEDULER, {}).get("state"),
        "sparse_tensor_module_names": set(),
        "global_steps": catalog.step or 0,
        "skipped_steps": 0,
        **states.get(sections.ENGINE, {}),
        "dp_world_size": catalog.world_size,
        "mp_world_size": 1,
        "ds_version": _RELEASE,
        "universal_checkpoint_info": {"universal_checkpoint_version": 0.2},
        **(client_state if isinstance(client_state, dict) else {"client_state": client_state}),
    }


def _module_state(catalog: Catalog, optimizer: OptimizerInfo, states: dict[str, Any]) -> dict[str, Any]:
    """The model's state dict, with an empty tensor for each parameter that has a folder of its own."""
    trained = optimizer.group_of()
    module: dict[str, Any] = {}
    for name, info in catalog.weights().items():
        if name in trained:
            module[name] = torch.empty(0, dtype=info.training_dtype or info.dtype)
        else:
            module[name] = Streamed(info.shape, info.dtype, Key(name))
    module |= {alias: module[name] for alias, name in catalog.aliases.items() if name in module}
    for section, value in states.items():
        if section.startswith(sections.EXTRA):
            module[f"{section.removeprefix(sections.EXTRA)}._extra_state".lstrip(".")] = value
    return module


def _optimizer_state(optimizer: OptimizerInfo, state: dict[str, Any], variant: Variant) -> dict[str, Any]:
    """Each group is written as ZeRO holds it: with one flat parameter, whose number is the group's."""
    names = [list(group["params"]) for group in optimizer.groups]
    groups = [{**group, "params": [number]} for number, group in enumerate(optimizer.groups)]
    content: dict[str, Any] = {"ds_version": _RELEASE, "param_groups": groups, "param_group_param_names": names}
    if groups and not any(group.keys() - {"params", "step"} or group.get("step") for group in groups):
        # No optimizer was saved. DeepSpeed lets one of the job's groups take several of these, but none share one.
        alone = [[name] for members in names for name in members]
        content |= {"param_groups": [groups[0] | {"params": [number]} for number in range(len(alone))]}
        content |= {"param_group_param_names": alone}
    if Variant.STAGE_3 in variant:
        # Stage 3 may give one object to all its sub groups, each of which would advance a tensor. A number stays one.
        steps = [state.get(members[0], {}).get("step", 0) if members else 0 for members in names]
        flat_state = {number: {"step": step} for number, step in enumerate(steps)}
        content["optimizer_state_dict"] = {"state": flat_state, "param_groups": groups}
        content["zero3_sub_group_params"] = dict(enumerate(names))
    return content


def _loss_scaler(states: dict[str, Any]) -> dict[str, Any]:
    saved = states.get(sections.LOSS_SCALE, {})
    if saved.keys() >= set(sections.SCALER_SETTINGS):
        scaler = _Scaler()
        vars(scaler).update(
            {"raise_error_at_min_scale": True, **saved}, cur_scale=saved["scale"], dynamic=True, dtype=torch.float16
        )
        return {"loss_scaler": scaler, "dynamic_loss_scale": True}
    if saved:
        log.warning("The loss scale was %s. DeepSpeed will start from the one in its config.", saved["scale"])
    return {}
