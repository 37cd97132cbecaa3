"""Any checkpoint as the files that stock DeepSpeed reads with `load_universal`, at any ZeRO stage."""

from __future__ import annotations

import copyreg
from typing import Any

import torch

from unified_ckpt.errors import UnsupportedError, log, some
from unified_ckpt.exporters.optimizer_file import state_by_name
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.format.torch_file import Streamed, TorchFile
from unified_ckpt.fragment import Catalog, Key, OptimizerInfo
from unified_ckpt.source import Source
from unified_ckpt.storage import check_name

# DeepSpeed compares this with 0.3.17 and nothing else.
_RELEASE = "0.20.0"
_SCALER_SETTINGS = ("scale_factor", "scale_window", "min_scale", "delayed_shift", "consecutive_hysteresis")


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


def universal_outputs(source: Source) -> list[Output]:
    """A source may add to the files with a section "universal": "model_file", and "tensors" by name."""
    catalog, states = source.catalog, source.states()
    extra = states.get("universal", {})
    trained = [name for name, info in catalog.weights().items() if info.role == "parameter"]
    optimizer = source.optimizer or OptimizerInfo(groups=[{"params": trained}])
    if optimizer.opaque_names:
        raise UnsupportedError(
            f"The universal format holds elementwise state only, and that of {some(optimizer.opaque_names)} is not."
        )
    state, outputs = state_by_name(catalog, optimizer), []
    for name in optimizer.group_of():
        for slot, value in {"fp32": Key(name), **state.get(name, {})}.items():
            if isinstance(value, Key):
                value = {"param": _streamed(catalog, value, torch.float32), **extra.get("tensors", {}).get(name, {})}
            elif slot == "step":
                # Stages 1 and 2 hand it on as it is. torch's optimizers need a tensor, and DeepSpeed's take one.
                value = torch.as_tensor(value, dtype=torch.float32, device="cpu")
            else:
                raise UnsupportedError(f"The universal format has no place for {slot} of {name}.")
            outputs.append(_output(check_name(f"zero/{name}/{slot}.pt", "parameter name"), value))
    model = _model_file(catalog, optimizer, states) | extra.get("model_file", {})
    # Stage 3 looks for another name, and takes only the buffers and the counters from it.
    buffers = {name: model["module"][name] for name in model["buffer_names"]}
    outputs.append(_output("zero_pp_rank_0_mp_rank_00_model_states.pt", model | {"module": buffers}))
    outputs.append(_output("mp_rank_00_model_states.pt", model))
    return [*outputs, _output("zero/optimizer_state.pt", _optimizer_file(optimizer, state, states))]


def _output(name: str, value: Any) -> Output:
    file = _File(value)
    return Output(name, file.most_bytes, [(tensor.origin, tensor.dtype) for tensor in file.streamed], file.write)


def _streamed(catalog: Catalog, key: Key, dtype: torch.dtype | None = None) -> Streamed:
    return Streamed(catalog.tensors[key].shape, dtype or catalog.tensors[key].dtype, key)


def _model_file(catalog: Catalog, optimizer: OptimizerInfo, states: dict[str, Any]) -> dict[str, Any]:
    weights, trained, counters = catalog.weights(), optimizer.group_of(), states.get("engine", {})
    module: dict[str, Any] = {
        name: torch.empty(0, dtype=info.training_dtype or info.dtype)
        if name in trained
        else _streamed(catalog, Key(name))
        for name, info in weights.items()
    }
    module |= {alias: module[name] for alias, name in catalog.aliases.items() if name in module}
    module |= {f"{n[6:]}._extra_state".lstrip("."): v for n, v in states.items() if n.startswith("extra/")}
    frozen = {name: info.shape for name, info in weights.items() if name not in trained and info.role != "buffer"}
    if frozen:
        log.warning("DeepSpeed's universal loader does not read frozen weights: load %s into the model.", some(frozen))
    client_state = states.get("client_state", {})
    return {
        "module": module,
        "buffer_names": [n for n in module if getattr(weights.get(catalog.aliases.get(n, n)), "role", "") == "buffer"],
        "optimizer": None,
        "param_shapes": [{name: torch.Size(weights[name].shape) for name in g["params"]} for g in optimizer.groups],
        "frozen_param_shapes": None if catalog.omitted else frozen,
        "shared_params": catalog.aliases,
        "lr_scheduler": states.get("scheduler", {}).get("state"),
        "sparse_tensor_module_names": set(),
        "global_steps": catalog.step or 0,
        "skipped_steps": 0,
        **counters,
        "dp_world_size": catalog.world_size,
        "mp_world_size": 1,
        "ds_version": _RELEASE,
        "universal_checkpoint_info": {"universal_checkpoint_version": 0.2},
        **(client_state if isinstance(client_state, dict) else {"client_state": client_state}),
    }


def _optimizer_file(optimizer: OptimizerInfo, state: dict[str, Any], states: dict[str, Any]) -> dict[str, Any]:
    groups = [{**group, "params": [number]} for number, group in enumerate(optimizer.groups)]
    # Stage 3 gives one object to all its sub groups, each of which would advance a tensor. So a number stays one.
    steps = [state.get(group["params"][0], {}).get("step", 0) for group in optimizer.groups]
    inner = {"state": {number: {"step": step} for number, step in enumerate(steps)}, "param_groups": groups}
    content = {"ds_version": _RELEASE, "param_groups": groups, "optimizer_state_dict": inner}
    saved = states.get("loss_scale", {})
    if saved.keys() >= set(_SCALER_SETTINGS):
        scaler = _Scaler()
        vars(scaler).update(
            {"raise_error_at_min_scale": True, **saved}, cur_scale=saved["scale"], dynamic=True, dtype=torch.float16
        )
        return content | {"loss_scaler": scaler, "dynamic_loss_scale": True}
    if saved:
        log.warning("The loss scale was %s. DeepSpeed will start from the one in its config.", saved["scale"])
    return content
