"""Which calls of `load_checkpoint` DeepSpeed's own loader served before `enable()`, and so may keep."""

from __future__ import annotations

from typing import Any

from unified_ckpt.adapters.deepspeed import EngineJob
from unified_ckpt.errors import CheckpointError
from unified_ckpt.format.manifest import LATEST
from unified_ckpt.importers import FORMATS
from unified_ckpt.importers.deepspeed import tag_folder
from unified_ckpt.importers.toolkit.files import File, read_torch
from unified_ckpt.importers.toolkit.pickles import fields
from unified_ckpt.source import Request
from unified_ckpt.storage import LocalStore, Store

# They decide where a parameter lies in the flat buffers. DeepSpeed's loader does not compare them.
_PLACEMENT = ("round_robin_gradients", "parameter_alignment")


def serves(engine: Any, root: Store, tag: str | None, folder: Store, request: Request) -> bool:
    """Whether DeepSpeed finds `folder` and restores it rightly, or rightly finds nothing. Reads one model file."""
    names = folder.entries()
    if not tag_folder.recognises(names):
        # A first launch may point at a folder that has only the model to start from.
        has_optimizer = any(name.startswith("optimizer") for name in names) or FORMATS["dcp"].recognises(names)
        return request.optimizer and not has_optimizer
    pointer = "latest_universal" if engine.load_universal_checkpoint() else LATEST
    named = (root.read(pointer, 4096) or b"").decode(errors="replace").strip() if tag is None else tag
    # DeepSpeed takes the path for a pattern.
    if not isinstance(root, LocalStore) or not named or "[" in folder.location:
        return False
    if engine.load_universal_checkpoint() or "zero" in names:
        return engine.load_universal_checkpoint() and "zero" in root.child(named).entries()
    if root.child(named).identity() != folder.identity():
        return False
    try:
        file = min(name for name in names if tag_folder.MODEL_FILE.fullmatch(name))
        experts = [name for name in names if name.startswith("expp_rank") and "_mp_rank_00_" in name]
        return _same_layout(engine, read_torch(File(folder, file)), file.startswith("zero_"), experts, request)
    except (CheckpointError, ValueError, KeyError):
        return True  # another checkpoint engine may have written it


def _same_layout(engine: Any, model: dict[str, Any], stage3: bool, expert_files: list[str], request: Request) -> bool:
    stage = engine.zero_optimization_stage()
    if stage3 != (stage == 3):
        return False
    if not stage3 and (not request.progress or (stage == 0 and not (request.optimizer and engine.optimizer))):
        return True  # only the module's state dict is read
    if model["mp_world_size"] != engine.mp_world_size or bool(model.get("param_shapes")) != (stage > 0):
        return False
    if stage and model["dp_world_size"] != engine.seq_dp_world_size:
        return False
    if not stage and engine.has_moe_layers:
        return len(expert_files) == max(getattr(module, "ep_size", 1) for module in engine.module.modules())
    if stage and (engine.has_moe_layers or engine.pipeline_parallelism):
        # The first rank holds other layers or experts if those are cut differently.
        live = {n: getattr(p, "ds_shape", p.shape) for n, p in engine.module.named_parameters() if p.requires_grad}
        if live != {name: shape for shapes in model["param_shapes"] for name, shape in shapes.items()}:
            return False
    saved = model["ds_config"]
    return not isinstance(saved, dict) or _settings(saved, stage) == _settings(EngineJob.config_of(engine), stage)


def _settings(config: dict[str, Any], stage: int) -> list[Any]:
    if stage == 0:  # each precision has a wrapper of its own
        return [bool(fields(config.get(key)).get("enabled")) for key in ("fp16", "bf16")]
    return [
        fields(config.get("zero_optimization")).get(key) or None
        for key in (_PLACEMENT if stage < 3 else ["sub_group_size"])
    ]
