"""Transformers and PEFT model folders, with the optimizer file that the stock Trainer or Accelerate puts in them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any

from unified_ckpt.conventions import model_config
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.errors import CorruptCheckpointError, some
from unified_ckpt.fragment import ANY_FROZEN, Catalog
from unified_ckpt.importers.huggingface import adapters, hub
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.files import File, understood
from unified_ckpt.importers.toolkit.naming import Groups, name_state
from unified_ckpt.importers.toolkit.state import Named, publish, same_values
from unified_ckpt.source import Adapter
from unified_ckpt.storage import check_name

# It has the weights in full precision and under their in-memory names.
_FSDP_WEIGHTS = "pytorch_model_fsdp.bin"
# In the order of preference.
_WEIGHTS = (
    _FSDP_WEIGHTS,
    *adapters.FILES,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_OPTIMIZERS = ("optimizer.pt", "optimizer.bin")
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")
_UNNAMED = (
    "Its optimizer state is saved by number, and the order of the parameters is not in the files. Load it into the "
    "job's model and optimizer, or give the command line the model's config.json with --config."
)


def recognises(names: Collection[str]) -> bool:
    # With no adapter named "default", all weights are in subfolders.
    only_subfolders = {model_config.TRAINER_STATE, "optimizer.pt", "README.md"} <= set(names)
    return only_subfolders or any(name in _WEIGHTS or _SHARD.fullmatch(name) for name in names)


def read(source: Imported, names: Collection[str]) -> None:
    file = next((name for name in _WEIGHTS if name in names), None)
    if file is None and (shard := next(filter(_SHARD.fullmatch, names), None)):
        file = re.sub(r"-\d+-of-\d+", "", shard) + ".index.json"  # so that the error names the missing index
    weights: dict[str, Any] | adapters.AdapterFiles
    if file is None or file in adapters.FILES:
        weights = adapters.AdapterFiles(source, source.store)
        if not weights.saved:
            raise CorruptCheckpointError(f"{source.path} has Trainer's state, and no file of weights.")
    else:
        weights = _read_shards(source, file) if file.endswith(".json") else source.load(file)
    optimizer = next((source.load(name) for name in _OPTIMIZERS if name in names), None)
    from_fsdp = file == _FSDP_WEIGHTS
    source.catalog.layout = {"backend": "FSDP" if from_fsdp else "PyTorch"}
    take(source, weights, optimizer, hub_names=not from_fsdp)


def take(
    source: Imported, weights: dict[str, Any] | adapters.AdapterFiles, optimizer: dict[str, Any] | None, hub_names: bool
) -> None:
    """Publish a module's and an optimizer's state dicts now, and again once the model is known.

    With `hub_names`, the weights are named and laid out as on the Hub, and their order says nothing.
    """

    def without_model() -> dict[str, Any]:
        return weights if isinstance(weights, dict) else weights.without_model()

    def settle(job: Adapter | None) -> None:
        if job is None and (outline := model_config.outline(source)):
            _publish(source, without_model(), optimizer, outline, None, ordered=True)
            return
        model = job.module if job else model_config.try_build(source)
        if model is None:
            _publish(source, without_model(), optimizer, None, None, ordered=not hub_names)
            return
        catalog = job.describe() if job else model_config.describe(model)
        if isinstance(weights, dict):
            renamed = hub.in_memory(weights, model, catalog, hub_names)
        else:
            renamed = weights.for_model(model, catalog)
        _publish(source, renamed, optimizer, catalog, job.group_names() if job else None, ordered=True)

    # Until then, the names of one file will do.
    as_saved = weights if isinstance(weights, dict) else next(iter(weights.saved.values()))
    _publish(source, as_saved, optimizer, None, None, ordered=False)
    source.settle = settle


def _publish(
    source: Imported,
    weights: dict[str, Any],
    optimizer: dict[str, Any] | None,
    model: Catalog | None,
    live: Groups | None,
    ordered: bool,
) -> None:
    named = Named()
    named.take_module({plain_name(name): value for name, value in weights.items()})
    if adapters.is_adapter(source, named.weights):
        named.omitted.add(ANY_FROZEN)
    if model:
        _fit(named, model)
    if optimizer is not None:
        found = name_state(named, optimizer, live, ordered=ordered)
        source.lacks_optimizer = None if found else _UNNAMED
        if found:
            _set_roles(named, model)
    publish(source, named)


def _read_shards(source: Imported, index: str) -> dict[str, Any]:
    file = File(source.store, index)
    with understood(file.path):
        places = json.loads(file.read_at(0, file.size))["weight_map"]
    files = [check_name(name, "file name") for name in sorted(set(places.values()))]
    shards = dict(zip(files, source.load_all(files)))
    if lost := [name for name, shard in places.items() if name not in shards[shard]]:
        raise source.mixed(f"{places[lost[0]]} lacks {some(lost)}.")
    return {name: shards[shard][name] for name, shard in places.items()}


def _fit(named: Named, model: Catalog) -> None:
    """Give the weights the model's order, ties and buffers, none of which the files record."""
    stored = {alias: named.weights[name] for alias, name in named.aliases.items()} | named.weights
    for alias, name in model.aliases.items():
        if alias in stored and (name not in stored or same_values(stored[alias].tensor, stored[name].tensor)):
            stored.setdefault(name, stored.pop(alias))
        if name in stored and alias not in stored:
            named.aliases[alias] = name
    named.aliases = {alias: name for alias, name in named.aliases.items() if alias not in stored}
    known = model.weights()
    named.weights = {name: stored[name]._replace(role=info.role) for name, info in known.items() if name in stored}
    named.weights |= {name: weight for name, weight in stored.items() if name not in known}


def _set_roles(named: Named, model: Catalog | None) -> None:
    trained = {name for group in named.groups or [] for name in group["params"]}
    for name, weight in list(named.weights.items()):
        # Without the model, a tie shows as an equal copy that the optimizer does not know.
        twins = (other for other in trained if same_values(named.weights[other].tensor, weight.tensor))
        if name not in trained and model is None and len(weight.tensor.shape) > 1 and (twin := next(twins, None)):
            named.aliases[name] = twin
            del named.weights[name]
        elif weight.role != "buffer":
            named.weights[name] = weight._replace(role="parameter" if name in trained else "frozen")
