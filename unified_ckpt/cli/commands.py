"""What the commands do. Each returns its report as plain data."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from unified_ckpt.cli import destination
from unified_ckpt.cli.diff import compare, compared_keys
from unified_ckpt.cli.inspection import finiteness
from unified_ckpt.cli.terminal import Bars
from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.conventions.folder_names import LATEST_UNIVERSAL
from unified_ckpt.conventions.sizes import SHARD_SIZE, parse_size
from unified_ckpt.errors import CheckpointNotFoundError, MismatchError, OptionError, log, some
from unified_ckpt.exporters import omissions, pretrained
from unified_ckpt.exporters.optimizer_file import Keys, optimizer_output
from unified_ckpt.exporters.outputs import Output, render, stored_slabs, write_all
from unified_ckpt.exporters.stock_guard import guard_outputs
from unified_ckpt.exporters.universal import universal_outputs, variant_for
from unified_ckpt.fragment import STATE, Key
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.translation import prepared
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.manager.search import open_source
from unified_ckpt.options import Options
from unified_ckpt.saving.convert import convert
from unified_ckpt.source import Source
from unified_ckpt.storage import Store, open_store, split_file

Report = dict[str, Any]
# The tensors that a command reads, of each model.
Reads = Mapping[Source, Collection[Key]]


def open_checkpoint(
    path: str,
    *,
    tag: str | None = None,
    part: str | None = None,
    config: str | None = None,
    facts: list[str] | None = None,
    names: str | None = None,
    to: str | None = None,
) -> Source:
    """A checkpoint, or one of its parts. The keywords are the flags, and `to` is the format that will be written."""
    pairs = (fact.partition("=") for fact in facts or ())
    known = {name.strip().replace("-", "_"): value for name, _, value in pairs}
    if config is not None:
        known["config"] = config
    source = open_source(path, tag, known)
    if part is None:
        return prepared(source, names, to)
    if part not in source.parts:
        saved = f"It has {', '.join(map(repr, source.parts))}." if source.parts else "It holds one model only."
        raise MismatchError(f"{source.path} has no part {part!r}. {saved}")
    return prepared(source.parts[part], names, to)


def verify(source: Source, bars: Bars) -> Report:
    """Opening the checkpoint has already checked that its files are there and cover every tensor."""
    models = _models(source)
    members = [member for model in models if isinstance(model, Imported) for member in model.members()]
    if members:
        total = sum(member.size for member in members if member.crc is not None)
    else:
        total = sum(model.stored_bytes(key) for model in models for key in model.catalog.tensors)
    source.verify(bars("Verifying", total))
    for model in models:
        model.states()
    return {
        "path": source.path,
        "format": source.format,
        "parts": list(source.parts),
        "bytes": total,
        **finiteness(source),
        "without_checksums": sorted({member.file.path for member in members if member.crc is None}),
    }


def diff(a: Source, b: Source, tolerance: float, weights_only: bool, with_parts: bool, bars: Bars) -> Report:
    """Each part that both have gets a report of the same form, under "parts"."""
    keys = {source: set(compared_keys(source, weights_only).values()) for source in (a, b)}
    with _checked(keys, bars):
        found = compare(a, b, tolerance, weights_only, bars("Comparing", _bytes({a: keys[a]})))
    first, second = (a.parts, b.parts) if with_parts else ({}, {})
    parts = {
        name: diff(first[name], second[name], tolerance, weights_only, False, bars) for name in first if name in second
    }
    return {
        "first": a.label,
        "second": b.label,
        "equal": not found and first.keys() == second.keys() and all(part["equal"] for part in parts.values()),
        **asdict(found),
        "parts": parts,
        "parts_only_in_first": [name for name in first if name not in second],
        "parts_only_in_second": [name for name in second if name not in first],
    }


@dataclass
class OptimizerExport:
    """The flags of `export --optimizer`."""

    file: str
    keys: Keys
    masters: bool


@dataclass
class ModelExport:
    """The flags of `export --model`."""

    folder: str
    dtype: str | None
    shard_bytes: int
    with_frozen: bool


def export(
    source: Source, optimizer: OptimizerExport | None, model: ModelExport | None, force: bool, bars: Bars
) -> Report:
    # The optimizer file is checked first and written last: it may lie in the model's folder, which must be new.
    planned = _plan_optimizer_file(source, optimizer, force) if optimizer else None
    report = _leave_out_parts(source)
    if model:
        report |= _export_model(source, model, force, bars)
    if planned:
        store, output = planned
        with store.writing(output.name, output.most_bytes) as sink, _checked({source: dict(output.wanted)}, bars):
            render(output, sink, stored_slabs(source, output.wanted, bars("Optimizer", output.most_bytes)))
        report["optimizer"] = store.path(output.name)
    return report


def _plan_optimizer_file(source: Source, flags: OptimizerExport, force: bool) -> tuple[Store, Output]:
    store, name = split_file(flags.file)
    if source.optimizer is None or all(group.keys() == {"params"} for group in source.optimizer.groups):
        reason = f" {source.lacks_optimizer}" if source.lacks_optimizer else ""
        others = [repr(part) for part in source.parts if source.parts[part].optimizer]
        advice = f" For that of {some(others)}, pass --part." if others else ""
        raise MismatchError(f"{source.label} holds no optimizer state to write.{reason}{advice}")
    if name in (".", "..") or store.entries().get(name, 0) is None:
        raise OptionError(f"Expected the path of a file for --optimizer, got the folder {flags.file}.")
    if name in store.entries() and store.size(name) is None:
        raise OptionError(f"Expected the path of a file for --optimizer, got the pipe or device {flags.file}.")
    destination.refuse_existing(store, [] if store.size(name) is None else [name], source, force)
    output = optimizer_output(name, source.catalog, source.optimizer, keys=flags.keys, masters=flags.masters)
    _warn_if_lossy(source)
    _warn_of(omissions.of_optimizer(source.states()), store.path(name))
    return store, output


def _export_model(source: Source, flags: ModelExport, force: bool, bars: Bars) -> Report:
    store, dtype = open_store(flags.folder), getattr(torch, flags.dtype) if flags.dtype else None
    if source.catalog.lossy.masters and dtype == torch.float32:
        _warn_if_lossy(source)
    _warn_of(omissions.of_weights(source.states()), store.location)
    keys = [Key(name) for name, info in source.catalog.weights().items() if flags.with_frozen or info.role != "frozen"]
    with _new_folder(store, destination.MODEL_FOLDER, {source: keys}, force, bars) as folder:
        outputs = pretrained.folder_outputs(source, dtype, flags.shard_bytes, flags.with_frozen)
        write_all(source, folder, outputs, bars("Writing", sum(output.most_bytes for output in outputs)))
    return {"model": store.location, "files": sorted(output.name for output in outputs)}


def shrinking(precision: str, masters: bool) -> Options:
    return Options().updated({"optimizer_precision": precision, "save_master_weights": masters}, "the flags")


def to_unified(
    source: Source, path: str, allow_no_optimizer: bool, options: Options, force: bool, bars: Bars
) -> Report:
    store, reads = open_store(path), _reads_to_convert(_models(source), allow_no_optimizer)
    earlier = destination.derived_files(store)
    with _new_folder(store, destination.UNIFIED, reads, force, bars) as folder:
        files = pretrained.side_files(source, with_trainer_state=sections.TRAINER in source.states())
        beside = [Output.of_bytes(name, data) for name, data in files.items()]
        if source.side_files:  # like Trainer's own checkpoints, the folder opens with from_pretrained
            beside += pretrained.weight_outputs(source, source.catalog, None, parse_size(SHARD_SIZE), whole=True)
        if sections.TRAINER in source.states() and source.optimizer is not None:
            beside += guard_outputs()
        convert(source, folder, beside, options, bars("Writing", _bytes(reads)))
    # `from_pretrained` would go on opening the weights of the checkpoint that was replaced.
    for name in earlier - {output.name for output in beside}:
        store.remove(name)
    return {"source": source.label, "path": store.location, "format": "unified", "parts": list(source.parts)}


def to_universal(
    source: Source, path: str, allow_no_optimizer: bool, zero_stage: int | None, force: bool, bars: Bars
) -> Report:
    store, reads = open_store(path), _reads_to_convert([source], allow_no_optimizer)
    report = {"source": source.label, "path": store.location, "format": "universal", **_leave_out_parts(source)}
    states = source.states()
    _warn_of(omissions.of_weights(states) + omissions.of_optimizer(states), store.location)
    with _new_folder(store, destination.UNIVERSAL, reads, force, bars) as folder:
        write_all(source, folder, universal_outputs(source, variant_for(zero_stage)), bars("Writing", _bytes(reads)))
    parent, tag = store.parent()
    parent.write(LATEST_UNIVERSAL, tag.encode())
    return report


def clean(path: str, delete: bool) -> Report:
    store = open_store(path)
    if not store.entries():
        raise CheckpointNotFoundError(f"There is nothing at {store.location}: it is missing or empty.")
    manager = CheckpointManager(RankGroup(alone=True), store)
    described = remaining = _leftovers(manager)
    if delete:
        manager.clean()
        remaining = _leftovers(CheckpointManager(RankGroup(alone=True), store))
    kept = {item["path"] for item in remaining}
    return {
        "path": store.location,
        "dry_run": not delete,
        "leftovers": [item | {"removed": item["path"] not in kept} for item in described],
    }


def _leftovers(manager: CheckpointManager) -> list[Report]:
    saves = [{"path": item.data.location, "bytes": item.size, "state": item.state} for item in manager.leftovers()]
    return saves + [{"path": path, "bytes": size, "state": "spare"} for path, size in manager.spares().items()]


def _models(source: Source) -> list[Source]:
    return [source, *source.parts.values()]


def _leave_out_parts(source: Source) -> Report:
    """For an output that has room for one model."""
    if source.parts:
        log.warning(
            "Only the main model of %s is written. It also holds %s: write each with --part NAME.",
            source.path,
            ", ".join(map(repr, source.parts)),
        )
    return {"parts_left_out": list(source.parts)}


def _reads_to_convert(models: list[Source], allow_no_optimizer: bool) -> Reads:
    for model in models:
        _warn_if_lossy(model)
        if model.lacks_optimizer and not allow_no_optimizer:
            raise MismatchError(
                f"Converting {model.label} would lose its optimizer state. {model.lacks_optimizer} "
                "To convert the rest, pass --allow-no-optimizer."
            )
    return {model: [key for key in model.catalog.tensors if key.slot != STATE] for model in models}


def _warn_of(omitted: list[str], output: str) -> None:
    if omitted:
        log.warning("%s", omissions.warning(output, omitted))


def _warn_if_lossy(source: Source) -> None:
    if source.catalog.lossy:
        log.warning("%s is lossy: %s. So is what is made from it.", source.label, source.catalog.lossy)


@contextmanager
def _new_folder(store: Store, kind: destination.OutputKind, reads: Reads, force: bool, bars: Bars) -> Iterator[Store]:
    """A folder to fill, whose files appear in `store` only if what they were made from was undamaged."""
    with destination.folder_for(store, next(iter(reads)), force, kind) as folder:
        if folder is store:  # in a bucket, each file shows as soon as it is written
            _check(reads, bars)
        with _checked(reads, bars):
            yield folder


@contextmanager
def _checked(reads: Reads, bars: Bars) -> Iterator[None]:
    """Test another program's checksums on the bytes that the work reads. It ends only once they are known to hold."""
    for source in reads:
        if isinstance(source, Imported):
            source.check_while_reading()
    yield
    _check(reads, bars)


def _check(reads: Reads, bars: Bars) -> None:
    """A checksum covers a whole buffer, which is read again if the work has not read all of it."""
    for source, keys in reads.items():
        if isinstance(source, Imported):
            source.check(keys, bars("Checking", _bytes({source: keys})))


def _bytes(reads: Mapping[Any, Collection[Key]]) -> int:
    return sum(source.catalog.tensors[key].nbytes for source, keys in reads.items() for key in keys)
