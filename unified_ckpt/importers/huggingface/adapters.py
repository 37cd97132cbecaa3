"""PEFT's adapter files: the default adapter's in a folder, and each other's in a subfolder of its name."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from unified_ckpt.conventions import model_config
from unified_ckpt.conventions.model_config import ADAPTER_CONFIG, DEFAULT_ADAPTER, PEFT_PREFIX
from unified_ckpt.errors import CorruptCheckpointError
from unified_ckpt.exporters.model_folder import has_adapters, placeholders
from unified_ckpt.fragment import Catalog, Key
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.state import same_start
from unified_ckpt.source import Adapter
from unified_ckpt.storage import Store

FILES = (model_config.ADAPTER_FILE, "adapter_model.bin")
Weights = dict[str, Any]


class AdapterFiles:
    """The adapters of one folder."""

    def __init__(self, source: Imported, store: Store) -> None:
        self._source = source
        self._folders = _adapter_folders(store)
        # By the adapter's name, with the tensors named as in its file.
        self.saved = {adapter: source.load(file, folder) for adapter, (folder, file) in self._folders.items()}

    def without_model(self) -> Weights:
        """All tensors, with the adapter's name put back where LoRA has it. PEFT drops that name when it saves."""
        merged: Weights = {}
        for adapter, saved in self.saved.items():
            config = model_config.read_json(self._folders[adapter][0], ADAPTER_CONFIG)
            weights = {_lora_name(name, adapter, config): tensor for name, tensor in saved.items()}
            if all(same_start(weights[name], merged[name]) for name in weights.keys() & merged.keys()):
                merged |= weights
            else:
                self._source.note(f"The adapter {adapter!r} is left out. For its names, pass the base's --config.")
        return merged

    def for_model(self, model: Any, catalog: Catalog) -> Weights:
        """All tensors under their names in a model. Those that it lacks keep theirs, so that a load lists them."""
        if not has_adapters(model):
            return {name: tensor for saved in self.saved.values() for name, tensor in saved.items()}
        merged: Weights = {}
        for adapter, saved in self.saved.items():
            if live := self._live_name(adapter, list(model.peft_config)):
                merged |= with_model_names(saved, live, catalog)
            else:
                self._source.note(f"The model has no adapter {adapter!r}, so that one is not loaded.")
        return merged

    def _live_name(self, adapter: str, live: list[str]) -> str | None:
        if adapter in live:
            return adapter
        # Transformers saves its active adapter in the folder itself, whatever its name.
        unsaved = [name for name in live if name not in self.saved]
        return unsaved[0] if unsaved and (adapter == DEFAULT_ADAPTER or len(self.saved) == 1) else None


def with_model_names(saved: Weights, adapter: str, model: Catalog) -> Weights:
    state = placeholders(model)
    # The adapter's own copies come last, and so go over the modules that they stand in for.
    ordered = sorted(state, key=lambda name: model_config.is_of_adapter(name, adapter))
    names = {model_config.saved_name(name, adapter).removeprefix(PEFT_PREFIX): name for name in ordered}
    return {
        name if name in state else names.get(name.removeprefix(PEFT_PREFIX), name): tensor
        for name, tensor in saved.items()
    }


def is_adapter(source: Imported, names: Collection[str]) -> bool:
    """Whether the weights are a PEFT adapter's without its base."""
    if any(file.name in FILES for file in source.files):
        return True
    return any(".lora_" in name for name in names) and not any("proj.base_layer." in name for name in names)


def add_frozen(source: Imported, store: Store) -> None:
    """Complete an engine's files that lack the frozen weights: a frozen adapter or added tokens are only in `store`."""
    try:
        files = AdapterFiles(source, store)
    except CorruptCheckpointError as error:  # DeepSpeed itself resumes without these files
        source.note(f"No frozen weights are taken from the adapter files. {error}")
        return
    settle_engine = source.settle

    def settle(job: Adapter | None) -> None:
        settle_engine(job)
        held = {*source.catalog.weights(), *source.catalog.aliases}
        if job:
            catalog = job.describe()
            weights = files.for_model(job.module, catalog)
            weights = {name: tensor for name, tensor in weights.items() if Key(name) in catalog.tensors}
        else:
            prefix = "" if any(name.startswith(PEFT_PREFIX) for name in held) else PEFT_PREFIX
            weights = {name.removeprefix(prefix): tensor for name, tensor in files.without_model().items()}
            held |= {model_config.saved_name(name, adapter) for name in held for adapter in files.saved}
        for name, tensor in weights.items():
            if name not in held and tensor.numel:  # ZeRO-3 may have saved empty placeholders
                source.add(Key(name), tensor, "frozen")

    source.settle = settle


def _adapter_folders(store: Store) -> dict[str, tuple[Store, str]]:
    """The folder and the file of each adapter."""
    entries = store.entries()
    listings = {DEFAULT_ADAPTER: (store, entries)}
    for name in sorted(name for name, size in entries.items() if size is None and name != DEFAULT_ADAPTER):
        if model_config.is_adapter_folder(store.child(name)):
            listings[name] = store.child(name), store.child(name).entries()
    return {
        adapter: (folder, files[0])
        for adapter, (folder, names) in listings.items()
        if (files := [file for file in FILES if file in names])
    }


def _lora_name(name: str, adapter: str, config: dict[str, Any]) -> str:
    places = [
        (r"\.lora_(embedding_)?[AB](?=(\.weight|\.bias)?$)", f".{adapter}"),
        (r"\.lora_magnitude_vector$", f".{adapter}.weight"),
        *(
            (rf"\.{re.escape(module)}(?=\.)", f".modules_to_save.{adapter}")
            for module in config.get("modules_to_save") or ()
        ),
    ]
    for pattern, inserted in places:
        if match := re.search(pattern, name):
            return name[: match.end()] + inserted + name[match.end() :]
    return name
