"""The further models that Accelerate's own `save_state` wrote, as the parts `model_1`, `model_2` and so on."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from unified_ckpt.conventions import folder_names, sections
from unified_ckpt.errors import CorruptCheckpointError, some
from unified_ckpt.importers.deepspeed import tag_folder
from unified_ckpt.importers.huggingface import dcp, folder
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.naming import shape_in_state
from unified_ckpt.importers.toolkit.state import scheduler_section
from unified_ckpt.storage import Store

# Each kind of file is numbered in the order in which the objects were prepared. The first may have no number.
_MODEL = re.compile(r"model(?:_(\d+))?\.safetensors|pytorch_model(?:_fsdp)?(?:_(\d+))?(?:\.bin)?")
_OPTIMIZER = re.compile(r"optimizer(?:_(\d+))?\.bin")
_SCHEDULER = re.compile(r"scheduler(?:_(\d+))?\.bin")
_GENERATORS = re.compile(r"random_states_(\d+)\.pkl")
_REGISTERED = re.compile(r"custom_checkpoint_(\d+)\.pkl")
_FIRST_ENGINE = "pytorch_model"


def holds_several_models(names: Collection[str]) -> bool:
    return count_processes(names) > 0 and max(_numbered(_MODEL, names), default=0) > 0


def count_processes(names: Collection[str]) -> int:
    """Each process that calls `save_state` writes its generators."""
    return len(_numbered(_GENERATORS, names))


def add_state(source: Imported, store: Store, names: Collection[str]) -> None:
    """What belongs to no model."""
    source.catalog.world_size = max(source.catalog.world_size, count_processes(names))
    if registered := _numbered(_REGISTERED, names):
        source.sections["registered"] = source.load_all([registered[number] for number in sorted(registered)], store)


def read(source: Imported, names: Collection[str]) -> None:
    """A folder of several models that were saved without DeepSpeed."""
    files = _model_files(source.store, names)
    models = [source, *(_new_part(source, source.store, number) for number in range(1, len(files)))]
    if source.format == "dcp":
        # Under FSDP, each optimizer has the number of its model.
        for number, model in enumerate(models):
            dcp.read(model, names, number)
        owners = dict(enumerate(models))
    else:
        owners = _read_whole_models(models, files, names)
    _add_schedulers(source, source.store, names, owners)


def add_engines(source: Imported, above: Store, names: Collection[str]) -> None:
    """Under DeepSpeed each model has a folder of its own in `above`. A path to a later one opens that one alone."""
    if source.store.parent()[1] != _FIRST_ENGINE:
        return
    models = [source]
    for number, engine in enumerate(_model_files(above, names)[1:], 1):
        models.append(_new_part(source, above.child(engine), number))
        tag_folder.read(models[-1], models[-1].store.entries())
    trained = [model for model in models if sections.OPTIMIZER in model.sections]
    _add_schedulers(source, above, names, dict(enumerate(trained)))


def _numbered(pattern: re.Pattern[str], names: Collection[str]) -> dict[int, str]:
    matches = filter(None, map(pattern.fullmatch, sorted(names)))
    return {int(match[match.lastindex]) if match.lastindex else 0: match[0] for match in matches}


def _model_files(store: Store, names: Collection[str]) -> list[str]:
    files = _numbered(_MODEL, names)
    if missing := [number for number in range(len(files)) if number not in files]:
        raise CorruptCheckpointError(f"{store.location} has {files[max(files)]}, and lacks model number {missing[0]}.")
    return [files[number] for number in range(len(files))]


def _new_part(source: Imported, store: Store, number: int) -> Imported:
    part = Imported(store, source.format, source.comm, source.facts)
    part.part = folder_names.further_model(number)
    source.parts = {**source.parts, part.part: part}
    return part


def _read_whole_models(models: list[Imported], files: list[str], names: Collection[str]) -> dict[int, Imported]:
    """Returns the model that each optimizer steps, by the optimizer's number. The files tell that only by shapes."""
    source = models[0]
    weights = {model: model.load(file) for model, file in zip(models, files)}
    optimizers: dict[Imported, dict[str, Any]] = {}
    owners, unplaced = {}, []
    optimizer_files = _numbered(_OPTIMIZER, names)
    for number, file in sorted(optimizer_files.items()):
        saved = source.load(file)
        fitting = [model for model in models if model not in optimizers and _fits(saved, weights[model])]
        if not fitting:
            unplaced.append(file)
            continue
        owners[number] = owner = fitting[0]
        optimizers[owner] = saved
        if fitting[1:] and len(optimizer_files) != len(models):
            source.note(f"{file} fits several models. It is taken to be that of {files[models.index(owner)]}.")
    for model, file in zip(models, files):
        model.catalog.layout = {"backend": "FSDP" if "fsdp" in file else "PyTorch"}
        # A pickled state dict keeps the module's order, and safetensors does not.
        folder.take(model, weights[model], optimizers.get(model), hub_names=not file.endswith(".bin"))
        if unplaced and model not in optimizers:
            model.lacks_optimizer = f"The state in {some(unplaced)} is not that of one model alone."
    if unplaced and len(optimizers) == len(models):
        source.note(f"Each model has an optimizer without {some(unplaced)}, whose state is left out.")
    return owners


def _fits(optimizer: dict[str, Any], weights: dict[str, Any]) -> bool:
    held = Counter(tensor.shape for tensor in weights.values() if isinstance(tensor, Lazy))
    needed = Counter(shape for shape in map(shape_in_state, optimizer["state"].values()) if shape is not None)
    return needed <= held and sum(len(group["params"]) for group in optimizer["param_groups"]) <= held.total()


def _add_schedulers(source: Imported, store: Store, names: Collection[str], owners: dict[int, Imported]) -> None:
    """A scheduler is taken to drive the optimizer of its number."""
    for number, file in _numbered(_SCHEDULER, names).items():
        if owner := owners.get(number):
            owner.sections[sections.SCHEDULER] = scheduler_section(owner, owner.load(file, store))
        else:
            source.note(f"{file} belongs to no optimizer that was read, and is left out.")
