"""torch.distributed.checkpoint folders. Each stored chunk is a `torch.save` archive inside a larger file."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import torch

from unified_ckpt.conventions import sections
from unified_ckpt.conventions.optimizers import merge_groups
from unified_ckpt.errors import CorruptCheckpointError, UnsupportedError, listing
from unified_ckpt.geometry import Box
from unified_ckpt.importers.huggingface import folder
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.files import File, Member, Storage, read_torch, understood
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.pickles import Unpickler, fields
from unified_ckpt.importers.toolkit.state import scheduler_section
from unified_ckpt.source import Progress
from unified_ckpt.storage import Store, check_name

METADATA = ".metadata"
# Accelerate's subfolders, by the number of the model.
_MODEL_FOLDER, _OPTIMIZER_FOLDER = "pytorch_model_fsdp_{}", "optimizer_{}"
_MODEL_KEYS = ("model", "module", "model_state_dict", "model_state", "state_dict")


def recognises(names: Collection[str]) -> bool:
    return METADATA in names or _MODEL_FOLDER.format(0) in names or any(name.endswith(".distcp") for name in names)


def read(source: Imported, names: Collection[str], number: int = 0) -> None:
    subfolders = _MODEL_FOLDER.format(number), _OPTIMIZER_FOLDER.format(number)
    stores = [source.store.child(name) for name in subfolders if name in names]
    tree = {key: value for store in stores or [source.store] for key, value in _read_tree(source, store).items()}
    optimizer = _pop(tree, lambda key, value: any(str(k).partition(".")[0] == "param_groups" for k in value))
    scheduler = _pop(tree, lambda key, value: key in ("scheduler", "lr_scheduler"))
    model = _pop(tree, lambda key, value: key in _MODEL_KEYS)
    if model is None:
        model = {key: tree.pop(key) for key, value in list(tree.items()) if isinstance(value, Lazy)}
    if scheduler:
        source.sections[sections.SCHEDULER] = scheduler_section(source, scheduler)
    source.sections[sections.CLIENT_STATE] = {key: value for key, value in tree.items() if value != {}}
    source.catalog.layout = {"backend": "torch.distributed.checkpoint"}
    folder.take(source, model, optimizer and _torch_form(optimizer), hub_names=False)


class _Chunk(Member):
    """Opened when first read, since a rank needs few of them."""

    @cached_property
    def archive(self) -> tuple[File, Any]:
        file = File(self.file.store, self.file.name, self.offset, self.size)
        return file, read_torch(file)

    def check(self, progress: Progress | None = None) -> None:
        for member in self.archive[0].members.values():
            member.check(progress)


# By the name of the value, and the start of the chunk in it.
Chunks = dict[tuple[str, tuple[int, ...]], _Chunk]


class _ChunkStorage(Storage):
    member: _Chunk

    def read_range(self, start: int, out: torch.Tensor) -> None:
        with understood(f"{self.member.name} in {self.member.file.path}"):
            self.member.archive[1].flat().narrow(0, start, len(out)).read_into(out)


def _read_tree(source: Imported, store: Store) -> dict[Any, Any]:
    """The state dict that was saved, nested as it was."""
    file = File(store, METADATA)
    with understood(file.path):
        metadata = fields(Unpickler(io.BytesIO(file.read_at(0, file.size))).load())
        chunks = _chunks(source, store, metadata["storage_data"])
    small = [
        chunks[name, ()] for name, entry in metadata["state_dict_metadata"].items() if "chunks" not in fields(entry)
    ]
    source.each(lambda chunk: chunk.archive, small)
    tree: dict[Any, Any] = {}
    for name, entry in metadata["state_dict_metadata"].items():
        value = _tensor(name, fields(entry), chunks) if "chunks" in fields(entry) else chunks[name, ()].archive[1]
        *path, last = (metadata.get("planner_data") or {}).get(name, (name,))
        node = tree
        for key in path:
            node = node.setdefault(key, {})
        node[last] = value
    return tree


def _tensor(name: str, described: dict[str, Any], chunks: Chunks) -> Lazy:
    shape, properties = described["size"], described["properties"]
    # Newer releases pickle the properties as a tuple that begins with the dtype.
    dtype = properties.state[0] if isinstance(properties.state, tuple) else fields(properties)["dtype"]
    if not shape.numel():
        return lazy.held(torch.empty(shape, dtype=dtype))
    boxes = [Box(tuple(chunk["offsets"]), tuple(chunk["sizes"])) for chunk in map(fields, described["chunks"])]
    blocks = [(box, Lazy.over(_ChunkStorage(chunks[name, box.start], dtype), box.size)) for box in boxes if box.volume]
    return lazy.assembled(shape, blocks)


def _chunks(source: Imported, store: Store, stored: dict[Any, Any]) -> Chunks:
    places = {(fields(i)["fqn"], tuple(fields(i).get("offset") or ())): fields(place) for i, place in stored.items()}
    ends: dict[str, int] = {}
    for place in places.values():
        if place.get("transform_descriptors"):
            raise UnsupportedError(f"{store.location} was saved through {place['transform_descriptors']}.")
        name = check_name(place["relative_path"], "file name")
        ends[name] = max(ends.get(name, 0), place["offset"] + place["length"])
    sizes = store.entries()
    files = {name: File(store, name) for name in ends if sizes.get(name) is not None}
    faults = [f"{store.path(name)} is missing" for name in ends if name not in files]
    faults += [f"{f.path} has {f.size:,} bytes, not {ends[n]:,}" for n, f in files.items() if f.size != ends[n]]
    if faults:
        raise CorruptCheckpointError(
            f"{source.path} is truncated, or mixes files from different saves:{listing(faults)}"
        )
    source.files += files.values()
    source.catalog.world_size = max(source.catalog.world_size, len({name.rpartition("_")[0] for name in files}))
    chunks = {}
    for (name, start), place in places.items():
        file = files[place["relative_path"]]
        chunk = _Chunk(file, f"{name} at {start}", place["offset"], place["length"], crc=0)
        chunks[name, start] = file.members[chunk.name] = chunk
    return chunks


def _pop(tree: dict[Any, Any], wanted: Any) -> Any:
    """Take out the outermost dict that is wanted."""
    found = [(parent, key) for parent, key in _branches(tree) if wanted(key, parent[key])]
    return found[0][0].pop(found[0][1]) if found else None


def _branches(tree: dict[Any, Any]) -> Iterator[tuple[dict[Any, Any], Any]]:
    keys = [key for key, value in tree.items() if isinstance(value, dict)]
    yield from ((tree, key) for key in keys)
    for key in keys:
        yield from _branches(tree[key])


def _torch_form(saved: dict[Any, Any]) -> dict[str, Any]:
    if "param_groups" in saved:
        groups = saved["param_groups"]
        return {"state": saved.get("state", {}), "param_groups": [groups[number] for number in range(len(groups))]}
    # `flatten_optimizer_state_dict` gives "state.NAME.SLOT" and "param_groups.NAME.SETTING".
    by_name: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        kind, _, rest = key.partition(".")
        name, _, slot = rest.rpartition(".")
        by_name[kind].setdefault(name, {})[slot] = value
    singles = [(None, {**settings, "params": [name]}) for name, settings in by_name["param_groups"].items()]
    return {"state": by_name["state"], "param_groups": merge_groups(singles)}
