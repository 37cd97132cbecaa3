"""Other programs' checkpoints, each as a `Source`."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from unified_ckpt.comm import RankGroup
from unified_ckpt.importers.deepspeed import internlm, megatron, tag_folder, universal
from unified_ckpt.importers.huggingface import accelerate, dcp, folder, trainer
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.files import understood
from unified_ckpt.storage import Store

Importer = Callable[[Store, RankGroup, dict[str, Any]], Imported]
# Each format's module has `recognises(names)` and `read(source, names)`. The first that recognises a folder reads it.
FORMATS: dict[str, Any] = {
    "universal": universal,
    "megatron": megatron,
    "internlm": internlm,
    "deepspeed": tag_folder,
    "dcp": dcp,
    "transformers": folder,
}


def importer_for(names: Collection[str]) -> Importer | None:
    """The importer that reads a folder with these entries."""
    return next((partial(_read, format, names) for format in FORMATS if FORMATS[format].recognises(names)), None)


def _read(format: str, names: Collection[str], store: Store, comm: RankGroup, facts: dict[str, Any]) -> Imported:
    source = Imported(store, format, comm, facts)
    with understood(store.location):
        reader = accelerate if accelerate.holds_several_models(names) else FORMATS[format]
        reader.read(source, names)
        trainer.add_state(source)
    return source
