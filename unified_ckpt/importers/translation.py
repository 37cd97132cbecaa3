"""A model-parallel import, or its converted copy, in the form that the next program wants."""

from __future__ import annotations

import copy
import json
from typing import Any

import torch

from unified_ckpt.conventions import model_config, sections
from unified_ckpt.errors import OptionError, UnsupportedError, some
from unified_ckpt.fragment import STATE, Key
from unified_ckpt.importers import FORMATS
from unified_ckpt.importers.toolkit import tables
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Elements, Lazy
from unified_ckpt.source import Source
from unified_ckpt.storage import open_store


def prepared(source: Source, names: str | None = None, to: str | None = None) -> Source:
    """`source` under Transformers' names if asked, and ready to be written in the format `to`.

    Checkpoints of other origins already have their model's names, and come back as they are.
    """
    if names not in (None, "transformers"):
        raise OptionError(f"Bad value {names!r} for names: expected 'transformers'.")
    if not _is_model_parallel_import(source):
        if to and (unused := source.facts.keys() - {"config"}):
            raise OptionError(f"{source.path} records all that is needed. Leave out the fact {some(sorted(unused))}.")
        return source
    origin = source.states()[tables.ORIGIN]
    program, known = FORMATS[origin["format"]], tables.with_given(source.facts, source.path, origin["facts"])
    if names:
        return _as_transformers(_editable(source), program, known)
    if to:
        tables.require(source.path, known, *program.NEEDS)
    if to == "universal" and hasattr(program, "for_universal"):
        source = _editable(source)
        program.for_universal(source, known)
    return source


def _is_model_parallel_import(source: Source) -> bool:
    if isinstance(source, Imported):
        return tables.ORIGIN in source.sections
    return Key(tables.ORIGIN, STATE) in source.catalog.tensors


def _as_transformers(source: Imported, program: Any, known: dict[str, Any]) -> Imported:
    saved, tensors, table = copy.deepcopy(source.catalog), dict(source.tensors), program.table(known)
    rules, targets = {}, {}
    for name in saved.weights():
        rules[name], found = tables.lookup(table, name)
        place = {"n": int(found.get("n", 0)) - program.FIRST_BLOCK, "p": found.get("p")}
        targets[name] = rules[name].targets.format(**place).split()
    _refuse(source, [f"it has no place for {name}" for name in targets if not targets[name]])
    config = program.config(source, saved, known)
    source.tensors.clear()
    source.catalog.tensors.clear()
    for key, tensor in tensors.items():
        for target, block in zip(targets[key.name], tables.chunks(tensor, rules[key.name])):
            source.add_like(Key(target, key.slot), block, saved.tensors[key])
    source.catalog.aliases = dict(program.TIES)
    _describe(source, config)
    optimizer = source.sections[sections.OPTIMIZER]
    optimizer["scalars"] = {new: values for name, values in optimizer["scalars"].items() for new in targets[name]}
    for group in optimizer["groups"]:
        group["params"] = [new for name in group["params"] for new in targets[name]]
    # The schedule's state is of a class that only the program that saved has.
    for section in (tables.ORIGIN, sections.SCHEDULER):
        source.sections.pop(section, None)
    state = json.dumps({"global_step": source.catalog.step or 0})
    # "joins" names the program that the run came from, for Trainer's messages.
    source.sections[sections.TRAINER] = {"state": state, "joins": source.catalog.layout["backend"]}
    return source


def _describe(source: Imported, config: dict[str, Any]) -> None:
    """Give the source a config.json, and check that the model which it describes has just these tensors."""
    beside = model_config.find(source, model_config.CONFIG)
    tokens = {key: value for key, value in beside.items() if key.endswith("_token_id")}
    dtype = next(info.training_dtype or info.dtype for info in source.catalog.weights().values())
    config = {**tokens, **config, "dtype": str(dtype).removeprefix("torch.")}
    source.side_files = {model_config.CONFIG: json.dumps(config, indent=2).encode() + b"\n"}
    wanted = {name: info.shape for name, info in model_config.describe(model_config.build(source)).weights().items()}
    held = {name: info.shape for name, info in source.catalog.weights().items()}
    misfits = [name for name in wanted | held if wanted.get(name) != held.get(name)]
    _refuse(
        source, [f"{name} would be {wanted.get(name, 'absent')}, not {held.get(name, 'absent')}" for name in misfits]
    )


def _refuse(source: Source, reasons: list[str]) -> None:
    if reasons:
        raise UnsupportedError(f"Transformers' class for {source.path} cannot express it: {some(reasons, 3)}.")


def _editable(source: Source) -> Imported:
    """The same checkpoint, with tensors that can be cut and renamed."""
    if isinstance(source, Imported):
        vars(source).pop("optimizer", None)  # a cached copy
        return source
    view = Imported(open_store(source.path), source.format, facts=source.facts)
    view.catalog, view.sections = copy.deepcopy(source.catalog), source.states()
    view.notes = view.sections[sections.NOTES]
    view.catalog.tensors.clear()
    view.verify = source.verify  # type: ignore[method-assign]
    for key, info in source.catalog.tensors.items():
        if key.slot != STATE:
            view.add_like(key, Lazy.over(_Stored(source, key), info.shape), info)
    return view


class _Stored(Elements):
    def __init__(self, source: Source, key: Key) -> None:
        self._source, self._key = source, key
        self.dtype = source.catalog.tensors[key].dtype

    def read_range(self, start: int, out: torch.Tensor) -> None:
        self._source.fill_range({self._key: out}, start)
