"""DeepSpeed's universal format: a folder of whole tensors for each parameter, beside copies of the model files."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from unified_ckpt.errors import CorruptCheckpointError, UnsupportedError, listing, some
from unified_ckpt.importers.deepspeed import tag_folder, zero
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.state import Named, publish
from unified_ckpt.storage import check_name


def recognises(names: Collection[str]) -> bool:
    return "zero" in names and tag_folder.recognises(names)


def read(source: Imported, names: Collection[str]) -> None:
    # Our own output may have a model file for either stage.
    names = [name for name in names if name.startswith("mp_rank_")] or list(names)
    ranks = tag_folder.count_model_parallel_ranks(names)
    by_rank = [tag_folder.read_models(source, names, rank) for rank in range(ranks)]
    models, model = by_rank[0], by_rank[0][0]
    named = tag_folder.module_of(source, models)
    small = source.load("zero/optimizer_state.pt")
    named.groups, shapes = _groups(
        source, _saved_groups(small, model), [others[0]["param_shapes"] for others in by_rank]
    )
    _read_parameters(source, named, shapes, _stage3_steps(small, model))
    if by_rank[1:] and (frozen := [name for name, weight in named.weights.items() if weight.role == "frozen"]):
        raise UnsupportedError(
            f"{source.path} is model-parallel, and does not say how the frozen {some(frozen)} are cut."
        )
    if model.get("ds_autoep_layers"):
        raise UnsupportedError(f"{source.path} was converted from AutoEP. Open the checkpoint that it was made from.")
    tag_folder.drop_placeholders(source, named, model, zero.stage_of(small))
    publish(source, named)
    tag_folder.describe(source, models, zero.stage_of(small))
    source.catalog.world_size *= len(by_rank)
    source.sections |= zero.loss_scale(small)


def _saved_groups(small: dict[str, Any], model: dict[str, Any]) -> list[dict[str, Any]]:
    """Our export of a checkpoint with no optimizer repeats one group for each parameter, to fit any job's groups."""
    groups = small["param_groups"]
    is_repeated = all(group.keys() <= {"params", "step"} for group in groups)
    return groups[: len(model["param_shapes"])] if is_repeated else groups


def _stage3_steps(small: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """Each parameter's step. Stage 3 saves one for each sub group, and the other stages a file for each parameter."""
    state = small.get("optimizer_state_dict", {}).get("state", {})
    return {
        name: state.get(number, {}).get("step")
        for number, sub_group in enumerate(model["param_shapes"])
        for name in sub_group
    }


def _groups(
    source: Imported, saved: list[dict[str, Any]], by_rank: list[list[zero.Shapes]]
) -> tuple[list[dict[str, Any]], zero.Shapes]:
    """The groups with the parameters of all model-parallel ranks, and their shapes."""
    groups = [{**group, "params": []} for group in saved]
    shapes: zero.Shapes = {}
    for listed in by_rank:
        members = [g["params"] for g in zero.stage3_groups(saved, listed)] if tag_folder.is_stage3(source) else listed
        for group, params in zip(groups, members, strict=True):
            group["params"] += [name for name in params if name not in shapes]
        shapes |= {name: shape for group in listed for name, shape in group.items()}
    return groups, shapes


def _read_parameters(source: Imported, named: Named, shapes: dict[str, Any], steps: dict[str, Any]) -> None:
    folders = [f"zero/{check_name(name, 'parameter name')}" for name in shapes]
    found = source.each(lambda folder: {n for n in source.store.child(folder).entries() if n.endswith(".pt")}, folders)
    files = dict(zip(shapes, found))
    missing = []
    for group in named.groups or []:
        # ZeRO steps a group as one tensor, so its parameters have the same state.
        expected = {"fp32.pt"}.union(*(files[name] for name in group["params"]))
        missing += [
            source.store.path(f"zero/{n}/{file}") for n in group["params"] for file in sorted(expected - files[n])
        ]
    if missing:
        raise CorruptCheckpointError(f"{source.path} is not whole. These are missing:{listing(missing)}")
    wanted = [(name, file) for name in shapes for file in sorted(files[name])]
    for (name, file), saved in zip(wanted, source.load_all([f"zero/{name}/{file}" for name, file in wanted])):
        state = named.state.setdefault(name, {"step": steps.get(name)})
        if file == "step.pt":
            state["step"] = saved
            continue
        # Stage 3 writes bare flat tensors.
        tensor = saved["param"] if isinstance(saved, dict) else saved.reshape(shapes[name])
        if file == "fp32.pt":
            named.set_master(name, tensor)
        else:
            state[file.removesuffix(".pt")] = tensor
