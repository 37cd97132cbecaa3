"""The restricted reader of torch.save files, and lazy tensors."""

import argparse
import collections
import enum
import os
import random
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from unified_ckpt import CorruptCheckpointError
from unified_ckpt.format import small_state
from unified_ckpt.fragment import Fragment, Key
from unified_ckpt.geometry import Box
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.pickles import plain
from unified_ckpt.storage import open_store


def source_of(folder):
    return Imported(open_store(folder), "test")


class Colour(enum.Enum):
    RED = 1


class Settings(dict):
    pass


class Holder:
    def __init__(self):
        self.rate, self.myself = 0.5, self


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol, zipped", [(2, True), (4, True), (5, True), (2, False)])
def test_tensors_and_plain_values_come_back(tmp_path, protocol, zipped):
    base = torch.randn(6, 10)
    marked = torch.randn(3)
    marked.ds_id = 4
    tensors = {
        "view": base[1:4, 2:9:2],
        "transposed": base.T,
        "parameter": torch.nn.Parameter(torch.randn(2, 3).bfloat16()),
        "marked": marked,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        **({"fp8": torch.randn(5).to(torch.float8_e4m3fn)} if zipped else {}),
    }
    values = {
        "args": argparse.Namespace(lr=np.float32(2)),
        "steps": collections.Counter([3, 3]),
        "set": {1},
        "b": b"\xff",
    }
    array = np.asfortranarray(np.arange(6, dtype=np.uint32).reshape(2, 3))
    torch.save(
        [tensors, values, array], tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    source, unknown = source_of(tmp_path), set()
    got = plain(source.load("a.pt"), unknown)
    source.verify()
    assert (got[1], unknown) == (values, set())
    assert got[2].dtype == array.dtype and np.array_equal(got[2], array)
    for name, tensor in tensors.items():
        assert got[0][name].dtype == tensor.dtype and torch.equal(got[0][name].float(), tensor.float()), name


def test_storages_tagged_for_cuda_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(torch.arange(5), tmp_path / "a.pt")
    assert b"cuda:3" in (tmp_path / "a.pt").read_bytes()
    assert source_of(tmp_path).load("a.pt").read().tolist() == [0, 1, 2, 3, 4]


def test_unknown_classes_become_stand_ins_and_nothing_runs(tmp_path, monkeypatch):
    saved = {"a": Holder(), "b": Settings(x=1), "c": Colour.RED, "d": MakesFolder(str(tmp_path / "made"))}
    torch.save(saved, tmp_path / "a.pt")
    monkeypatch.setitem(sys.modules, __name__, None)
    unknown = set()
    got = plain(source_of(tmp_path).load("a.pt"), unknown)
    assert not (tmp_path / "made").exists()
    assert (got["a"].rate, got["b"], got["c"].args) == (0.5, {"x": 1}, (1,))
    assert {name.rpartition(".")[2] for name in unknown} == {"Holder", "Settings", "Colour", "mkdir"}
    assert small_state.decode(small_state.encode(got, "state"), "state") == got


@pytest.mark.parametrize("name", ["a.pt", "legacy.pt", "a.safetensors"])
@pytest.mark.parametrize(
    "damage, said",
    [
        (lambda data: data[:-900], "truncated"),
        (lambda data: b"", "empty|truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (lambda data: b"<html>Not found</html>", "begins with"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, said):
    path, tensors = tmp_path / name, {"w": torch.randn(1000)}
    if name.endswith(".pt"):
        torch.save(tensors, path, _use_new_zipfile_serialization=name == "a.pt")
    else:
        save_file(tensors, path)
    assert torch.equal(source_of(tmp_path).load(name)["w"].read(), tensors["w"])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CorruptCheckpointError, match=f"{name}.*({said})"):
        source_of(tmp_path).load(name)


def test_a_flipped_bit_stops_a_read_of_any_part_of_its_storage(tmp_path):
    torch.save(torch.randn(50_000), tmp_path / "a.pt")
    data = bytearray((tmp_path / "a.pt").read_bytes())
    data[100_000] ^= 1
    (tmp_path / "a.pt").write_bytes(data)
    source = source_of(tmp_path)
    source.add(Key("w"), source.load("a.pt").take(0, (3, 3)))
    for call in (source.verify, lambda: source.read(Key("w"))):
        with pytest.raises(CorruptCheckpointError, match=r"a\.pt is damaged"):
            call()


@pytest.mark.parametrize("seed", range(20))
def test_any_box_of_joined_and_rearranged_tensors(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(lazy, "CHUNK_BYTES", 40)
    monkeypatch.setattr(lazy, "_SPARE", [])
    rng = random.Random(seed)
    shape, ranks = [rng.randint(2, 6) for _ in range(3)], rng.randint(1, 5)
    whole, dim = torch.randn(shape), rng.randrange(3)
    piece = -(-whole.numel() // ranks)
    padded = torch.cat([whole.flatten(), torch.ones(piece * ranks - whole.numel())])
    torch.save([padded.chunk(ranks), [block.clone() for block in whole.chunk(2, dim)]], tmp_path / "a.pt")
    source = source_of(tmp_path)
    flats, blocks = source.load("a.pt")
    for tensor in (
        lazy.joined(flats).take(0, shape),
        lazy.striped(flats, 0, piece, shape),
        lazy.cat(blocks, dim),
        lazy.held(whole),
    ):
        rearranged = (shape[2] * shape[0], shape[1])
        source.add(Key("w"), tensor.permute(2, 0, 1).reshape(rearranged))
        start = [rng.randrange(n) for n in rearranged]
        box = Box(tuple(start), tuple(rng.randint(1, n - a) for n, a in zip(rearranged, start)))
        out = torch.empty(box.size[::-1], dtype=torch.float64).T
        source.fill([Fragment(Key("w"), box, out)])
        assert torch.equal(out.float(), whole.permute(2, 0, 1).reshape(rearranged)[box.slices(Box.whole(rearranged))])
