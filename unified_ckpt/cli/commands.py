"""What the commands do. Each returns its report as plain data."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from unified_ckpt.cli import destination
from unified_ckpt.cli import diff as diffing
from unified_ckpt.conventions import model_config
from unified_ckpt.conventions.folder_names import LATEST_UNIVERSAL
from unified_ckpt.errors import MismatchError, OptionError, UnsupportedError, log, some
from unified_ckpt.exporters.model_folder import ADAPTER_FILE, SHARD_BYTES, model_outputs, placeholders
from unified_ckpt.exporters.optimizer_file import Keys, optimizer_output
from unified_ckpt.exporters.outputs import Output, render, safetensors_output, stored_slabs
from unified_ckpt.exporters.universal import universal_outputs, variant_for
from unified_ckpt.fragment import ANY_FROZEN, MOMENT, OPAQUE, STATE, Catalog, Key
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.options import Options
from unified_ckpt.saving.convert import convert as write_unified
from unified_ckpt.source import Progress, Source
from unified_ckpt.storage import open_store, split_file

Report = dict[str, Any]
# Starts a progress bar, given its label and its total in bytes.
Bars = Callable[[str, int], Progress]
_WEIGHT_FILES = r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_SECTIONS = {"scheduler": "scheduler state", "rng/cpu": "random generators"}


def inspect(source: Source) -> Report:
    catalog, optimizer, states = source.catalog, source.optimizer, source.states()
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for key, info in catalog.tensors.items():
        kind = "optimizer" if key.slot.startswith((MOMENT, OPAQUE)) else info.role
        counts[kind] += math.prod(info.shape)
        sizes[kind] += source.stored_bytes(key)
    absent = (
        [] if optimizer else ["optimizer state" + (f": {source.lacks_optimizer}" if source.lacks_optimizer else "")]
    )
    if catalog.omitted:
        absent.append(
            "frozen weights" + ("" if ANY_FROZEN in catalog.omitted else f": {some(sorted(catalog.omitted))}")
        )
    steps = (
        {int(v["step"]) for v in (*optimizer.scalars.values(), *optimizer.opaque_values.values()) if "step" in v}
        if optimizer
        else set()
    )
    return {
        "path": source.path,
        "format": source.format,
        "lossy": catalog.lossy.options() or None,
        "step": catalog.step,
        "world_size": catalog.world_size,
        "layout": catalog.layout,
        "optimizer": optimizer
        and {
            "class": optimizer.kind or None,
            "state": sorted({key.slot.partition(".")[2] for key in catalog.tensors if "." in key.slot}),
            "steps": sorted(steps or {group["step"] for group in optimizer.groups if "step" in group}),
            "groups": [{**group, "params": len(group["params"])} for group in optimizer.groups],
        },
        "weights": len(catalog.weights()),
        "ties": catalog.aliases,
        "elements": {kind: count for kind, count in counts.items() if kind != "state"},
        "bytes": {kind: size for kind, size in sizes.items() if kind != "state"},
        "sections": sorted(name for name, value in states.items() if not isinstance(value, dict) or value),
        "absent": absent + [text for name, text in _SECTIONS.items() if name not in states],
        "notes": list(dict.fromkeys([*source.notes, *states.get("notes", ())])),
    }


def verify(source: Source, bars: Bars) -> Report:
    """Opening the checkpoint has already checked that its files are there and cover every tensor."""
    members = [m for file in source.files for m in file.members.values()] if isinstance(source, Imported) else []
    sizes = [member.size for member in members if member.crc is not None]
    total = sum(sizes) if members else sum(map(source.stored_bytes, source.catalog.tensors))
    source.verify(bars("Verifying", total))
    source.states()
    unchecked = sorted({member.file.path for member in members if member.crc is None})
    return {"path": source.path, "format": source.format, "bytes": total, "without_checksums": unchecked}


def diff(a: Source, b: Source, tolerance: float, weights_only: bool, bars: Bars) -> Report:
    keys = [list(dict.fromkeys(diffing.keys_of(source, weights_only).values())) for source in (a, b)]
    with _checked(a, keys[0], bars), _checked(b, keys[1], bars):
        found = diffing.diff(a, b, tolerance, weights_only, bars("Comparing", _bytes(a.catalog, keys[0])))
    report = asdict(found)
    report["tensors"] = {name: {"largest": gap, "elements": count} for name, (gap, count) in found.tensors.items()}
    return {"first": a.path, "second": b.path, "equal": not found, **report}


def export_optimizer(source: Source, file: str, keys: Keys, masters: bool, force: bool) -> Callable[[Bars], Report]:
    """Refuses now what it can, and returns the work."""
    store, name = split_file(file)
    if source.optimizer is None or all(group.keys() == {"params"} for group in source.optimizer.groups):
        raise MismatchError(f"{source.path} holds no optimizer state to write. {source.lacks_optimizer or ''}".strip())
    if name in (".", "..") or store.entries().get(name, 0) is None:
        raise OptionError(f"Expected the path of a file for --optimizer, got the folder {file}.")
    destination.refuse_existing(store, [name] if store.size(name) is not None else [], source, force)
    output = optimizer_output(name, source.catalog, source.optimizer, keys=keys, masters=masters)
    _warn_if_lossy(source)

    def write(bars: Bars) -> Report:
        with store.writing(name, output.most_bytes) as sink, _checked(source, dict(output.wanted), bars):
            render(output, sink, stored_slabs(source, output.wanted, bars("Optimizer", output.most_bytes)))
        return {"optimizer": store.path(name)}

    return write


def export_model(
    source: Source, folder: str, dtype: str | None, shard_bytes: int, frozen: bool, force: bool, bars: Bars
) -> Report:
    store, catalog = open_store(folder), source.catalog
    weights = {Key(n): info for n, info in catalog.weights().items() if frozen or info.role != "frozen"}
    cast = getattr(torch, dtype) if dtype else None
    if catalog.lossy.masters and cast == torch.float32:
        _warn_if_lossy(source)
    with (
        destination.folder_for(store, source, force, _WEIGHT_FILES) as staging,
        _checked(source, weights, bars) as checked,
    ):
        left_out = {key for key, info in catalog.tensors.items() if info.role == "frozen" and not frozen}
        kept = Catalog({key: info for key, info in catalog.tensors.items() if key not in left_out}, catalog.aliases)
        outputs = _weight_files(source, kept, cast, shard_bytes, whole=frozen)
        files = destination.side_files(model_config.homes(source), trainer=False) | dict(source.side_files)
        if outputs[0].name == ADAPTER_FILE:
            files.pop(model_config.CONFIG, None)
        elif model_config.CONFIG in files:
            files[model_config.CONFIG] = _config_for(files[model_config.CONFIG], outputs)
        outputs = [*(Output.of_bytes(name, data) for name, data in files.items()), *outputs]
        if staging is store:
            checked()
        destination.write_all(source, staging, outputs, bars("Writing", sum(o.most_bytes for o in outputs)))
    return {"model": store.location, "files": sorted(output.name for output in outputs)}


def convert(
    source: Source,
    folder: str,
    universal: bool,
    zero_stage: int | None,
    weights_only: bool,
    options: Options,
    force: bool,
    bars: Bars,
) -> Report:
    if zero_stage is not None and not universal:
        raise OptionError("The unified format loads at any stage. Leave out --zero-stage, or pass --to universal.")
    if universal and options.model_dump() != Options().model_dump():
        raise OptionError("The universal format is always exact. Leave out the flags that shrink, or --to universal.")
    _warn_if_lossy(source)
    if source.lacks_optimizer and not weights_only:
        raise MismatchError(
            f"Converting {source.path} would lose its optimizer state. {source.lacks_optimizer} "
            "To convert the rest, pass --allow-no-optimizer."
        )
    store, keys = open_store(folder), [key for key in source.catalog.tensors if key.slot != STATE]
    stale = r"zero|.*_model_states\.pt" if universal else r"unified-[0-9a-f]{24}|unified_manifest\.json"
    with destination.folder_for(store, source, force, stale) as staging, _checked(source, keys, bars) as checked:
        if staging is store:
            checked()
        progress = bars("Writing", _bytes(source.catalog, keys))
        if universal:
            destination.write_all(source, staging, universal_outputs(source, variant_for(zero_stage)), progress)
        else:
            files = destination.side_files(model_config.homes(source), trainer="trainer" in source.states())
            beside = [Output.of_bytes(name, data) for name, data in {**files, **source.side_files}.items()]
            if source.side_files:  # like Trainer's own checkpoints, the folder opens with from_pretrained
                beside += _weight_files(source, source.catalog, None, SHARD_BYTES, whole=True)
            write_unified(source, staging, beside, options, progress)
    if universal:
        parent, tag = store.parent()
        parent.write(LATEST_UNIVERSAL, tag.encode())
    return {"source": source.path, "path": store.location, "format": "universal" if universal else "unified"}


def _warn_if_lossy(source: Source) -> None:
    if source.catalog.lossy:
        log.warning("%s is lossy: %s. So is what is made from it.", source.path, source.catalog.lossy)


@contextmanager
def _checked(source: Source, keys: Collection[Key], bars: Bars) -> Iterator[Callable[[], None]]:
    """Test another program's checksums beside the work, which ends only once they are known to hold."""
    with ThreadPoolExecutor(1) as pool:
        progress = bars("Checking", _bytes(source.catalog, keys)) if isinstance(source, Imported) else None
        wait = pool.submit(source.check, keys, progress).result
        yield wait
        wait()


def _bytes(catalog: Catalog, keys: Iterable[Key]) -> int:
    return sum(catalog.tensors[key].nbytes for key in keys)


def _weight_files(source: Source, catalog: Catalog, dtype: Any, shard_bytes: int, whole: bool) -> list[Output]:
    names, model = catalog.weights(), None
    adapter = model_config.find(source, model_config.ADAPTER_CONFIG)
    if not adapter and whole and model_config.is_saved_as_it_is(source):
        return model_outputs(None, replace(catalog, aliases={}), dtype=dtype, shard_bytes=shard_bytes)
    try:
        model = model_config.build(source)
    except UnsupportedError as error:
        if not adapter:
            log.warning("%s The weights keep the names that they have in memory.", error)
    else:
        if model is None:
            log.warning(
                "No config.json lies beside %s. For a folder that from_pretrained opens, pass --config.", source.path
            )
    if adapter and model is None:
        # The base model's config is not on this machine. PEFT's own renaming needs only the adapter's name.
        like = placeholders(catalog, dtype)
        own = [
            n for n in names if model_config.saved_name(n) != n or (source.optimizer and names[n].role == "parameter")
        ]
        wanted = {model_config.saved_name(name): (Key(name), like[name].dtype) for name in own}
        return [safetensors_output(ADAPTER_FILE, catalog, wanted, {"format": "pt"})]
    if model is not None:
        _check_fit(source, catalog, model_config.describe(model), whole and not adapter)
    return model_outputs(model, catalog, dtype=dtype, shard_bytes=shard_bytes)


def _check_fit(source: Source, catalog: Catalog, model: Catalog, whole: bool) -> None:
    """`from_pretrained` would start a missing weight at random, and only warn."""
    stored = {name: tuple(tensor.shape) for name, tensor in placeholders(catalog).items()}
    stored |= {name: stored[alias] for alias, name in model.aliases.items() if alias in stored}
    needed = {
        n: info.shape for n, info in model.weights().items() if whole or (info.role == "parameter" and n in stored)
    }
    if misfits := [name for name, shape in needed.items() if stored.get(name) != shape]:
        found = f"has the shape {stored[misfits[0]]}, not {needed[misfits[0]]}" if misfits[0] in stored else "is absent"
        raise MismatchError(
            f"{source.path} does not hold the model that its config describes: {misfits[0]} {found}"
            + (f", and {some(misfits[1:])} do not fit either" if misfits[1:] else "")
            + ". Name the right config with --config."
        )


def _config_for(data: bytes, outputs: Sequence[Output]) -> bytes:
    """`from_pretrained` casts the weights to the dtype in the config."""
    dtypes = Counter(dtype for output in outputs for _, dtype in output.wanted if dtype.is_floating_point)
    config = json.loads(data)
    for key in {"dtype", *config.keys() & {"torch_dtype"}} if dtypes else ():
        config[key] = re.sub(r"^torch\.", "", str(dtypes.most_common(1)[0][0]))
    return json.dumps(config, indent=2).encode() + b"\n"
