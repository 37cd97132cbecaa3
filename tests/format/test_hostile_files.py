"""A changed manifest or index, with checksums made to fit, gives our error or the right data."""

import copy
import json
import random
import shutil

import pytest
import torch
import xxhash

import unified_ckpt
from tests.support.engines import Layout, save_run
from tests.support.faults import MANIFEST, data_file
from tests.support.ranks import error_of
from unified_ckpt import CheckpointError, CorruptCheckpointError, FormatVersionError, UnsupportedError
from unified_ckpt.format import manifest as limits
from unified_ckpt.manager.search import open_source

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    1 << 47,
    1 << 63,
    1 << 200,
    0.5,
    "",
    "F32",
    "U8",
    "state",
    "../x",
    "\0",
    [],
    [0],
    {},
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    run = save_run(Layout(3, 2), folder, save={"tag": "a", "gather_optimizer": True})
    return folder / "a", run.state


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "a")


def read_manifest(folder):
    return json.loads((folder / MANIFEST).read_text())


def write_signed(folder, manifest):
    text = json.dumps(manifest | {"digest": "0" * 16}, separators=(",", ":")).encode()
    (folder / MANIFEST).write_bytes(text.replace(b"0" * 16, xxhash.xxh3_64_hexdigest(text).encode(), 1))


def mutated(value, chance):
    """A copy with one change, at any depth."""
    holder = value = copy.deepcopy(value)
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (holder[key] and isinstance(holder[key], list | dict)) or chance.random() < 0.1:
            break
        holder = holder[key]
    change = chance.randrange(5)
    if change == 0:
        del holder[key]
    elif change == 1 and isinstance(holder, list):
        holder.insert(key, holder[key])
    elif change == 2:
        holder[key] = chance.choice(list(holder.values()) if isinstance(holder, dict) else holder)
    elif change == 3 and isinstance(holder[key], int):
        holder[key] += chance.choice([-1, 1])
    else:
        holder[key] = chance.choice(ODD_VALUES)
    return value


def is_accepted(folder, state):
    """Whatever can be read must be what the oracle saw."""
    try:
        checkpoint = unified_ckpt.open(folder)
        tensors = {
            f"weight/{name}": checkpoint.weights[name] for name in checkpoint.weights.keys() - checkpoint.aliases
        }
        for name, slots in checkpoint.optimizer_state.items():
            tensors |= {f"{slot}/{name}": torch.as_tensor(value) for slot, value in slots.items()}
        for key, tensor in tensors.items():
            assert torch.equal(tensor, state[key].to(tensor.dtype)), key
        assert len(tensors) == len([key for key in state if not key.startswith("live/")])
        assert checkpoint.client_state == {}
    except CheckpointError:
        return False
    return True


@pytest.mark.slow
def test_mutated_manifests(original, folder):
    manifest, outcomes = read_manifest(folder), []
    write_signed(folder, manifest)
    assert is_accepted(folder, original[1])
    for seed in range(300):
        print("seed", seed)
        chance = random.Random(seed)
        # Half go to the tables, which a choice among the top-level keys would seldom reach.
        part = chance.choice(["tensors", "layouts"]) if seed % 2 else None
        write_signed(folder, manifest | {part: mutated(manifest[part], chance)} if part else mutated(manifest, chance))
        outcomes.append(is_accepted(folder, original[1]))
    assert 10 < sum(outcomes) < 250


def test_mutated_indexes(original, folder):
    manifest, path, outcomes = read_manifest(folder), data_file(folder, 0), []
    data, file = path.read_bytes(), manifest["files"][0]
    index, rest = json.loads(data[8 : file["header_size"]]), data[file["header_size"] :]
    for seed in range(120):
        print("seed", seed)
        text = json.dumps(mutated(index, random.Random(seed))).encode()
        header = len(text).to_bytes(8, "little") + text
        path.write_bytes(header + rest)
        file.update(size=len(header + rest), header_size=len(header), header_digest=xxhash.xxh3_64_hexdigest(header))
        write_signed(folder, manifest)
        outcomes.append(is_accepted(folder, original[1]))
    assert 0 < sum(outcomes) < 60


@pytest.mark.parametrize("name", ["../victim", "a/../../victim", "/victim", "a\\..\\victim", "", "."])
def test_a_file_name_cannot_leave_the_folder(folder, name):
    (folder.parent / "victim").write_text("mine")
    write_signed(folder, read_manifest(folder) | {"derived": {name: {"size": 4, "digest": "0" * 16}}})
    kind, message = error_of(unified_ckpt.open, folder)
    assert kind is CorruptCheckpointError and "not a plain name" in message
    for tag in ("b", "a"):
        unified_ckpt.save(folder.parent / tag, torch.nn.Linear(1, 1), keep_last=1)
    assert (folder.parent / "victim").read_text() == "mine"


def test_retention_does_not_follow_a_link_out_of_the_folder(folder):
    (folder.parent / "victim").write_text("mine")
    (folder / "up").symlink_to(folder.parent)
    write_signed(folder, read_manifest(folder) | {"derived": {"up/victim": {"size": 4, "digest": "0" * 16}}})
    unified_ckpt.save(folder.parent / "b", torch.nn.Linear(1, 1), keep_last=1)
    assert (folder.parent / "victim").exists() and not (folder / MANIFEST).exists()


def test_a_newer_version_says_to_upgrade_and_is_neither_passed_over_nor_deleted(folder):
    unified_ckpt.save(folder.parent / "older", torch.nn.Linear(1, 1))
    write_signed(folder, read_manifest(folder) | {"version": 3, "unheard_of": 1})
    (folder.parent / "latest").write_text("a")
    kind, message = error_of(unified_ckpt.load, folder.parent, torch.nn.Linear(1, 1))
    assert kind is FormatVersionError and "Upgrade unified_ckpt" in message
    unified_ckpt.save(folder.parent / "b", torch.nn.Linear(1, 1), keep_last=1)
    assert data_file(folder, 0).exists()


def test_an_oversized_manifest_is_refused_unread(folder):
    with open(folder / MANIFEST, "r+b") as file:
        file.truncate(1 << 40)
    kind, message = error_of(unified_ckpt.open, folder)
    assert kind is CorruptCheckpointError and "the limit is 268,435,456" in message


@pytest.mark.parametrize("limit", ["MOST_VALUES", "MOST_RECORDS", "MOST_BOXES"])
def test_what_is_past_a_limit_is_neither_read_nor_written(folder, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    kind, message = error_of(open_source, folder)
    assert kind is CorruptCheckpointError and "the limit is 3" in message
    assert error_of(unified_ckpt.save, folder.parent / "b", torch.nn.Linear(1, 1))[0] is UnsupportedError
    assert not (folder.parent / "b").exists()
