"""`--force` leaves the old output or the new, whenever the command is stopped."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import unified_ckpt
from tests.support.stock import command, fingerprint
from unified_ckpt import CheckpointError

COMMANDS = {
    "unified": ["convert"],
    "universal": ["convert", "--to", "universal"],
    "one file": ["export", "--model"],
    "shards": ["export", "--max-shard-size", "16", "--model"],
}
OLD, NEW = 1.0, 2.0


class StoppedError(Exception):
    pass


@pytest.fixture(params=COMMANDS)
def write(request, tmp_path):
    """Writes a model whose weights all have one value to `tmp_path/run/out`, which has the old one and a note."""

    def write(value, code=0):
        first, *rest = COMMANDS[request.param]
        command(first, tmp_path / str(value), "--force", *rest, tmp_path / "run/out", code=code)

    for value in (OLD, NEW):
        model = torch.nn.Linear(2, 2)
        torch.nn.utils.vector_to_parameters(torch.full([6], value), model.parameters())
        unified_ckpt.save(tmp_path / str(value), model)
    write(OLD)
    (tmp_path / "run/out/note.txt").write_text("mine")
    write.kind = request.param
    return write


def values_in(folder):
    return {value for tensor in unified_ckpt.open(folder).weights.values() for value in tensor.flatten().tolist()}


def before_each_rename(monkeypatch, act):
    rename, calls = Path.rename, []

    def counted(origin, destination):
        calls.append(origin)
        act(len(calls))
        return rename(origin, destination)

    monkeypatch.setattr(Path, "rename", counted)
    return calls


def test_a_signal_during_the_renames_waits_for_the_last(write, tmp_path, monkeypatch):
    def stop(number, frame):
        raise StoppedError

    before_each_rename(monkeypatch, lambda count: signal.raise_signal(signal.SIGTERM))
    handler = signal.signal(signal.SIGTERM, stop)
    try:
        with pytest.raises(StoppedError):
            write(NEW)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert values_in(tmp_path / "run/out") == {NEW}
    assert [name for name in os.listdir(tmp_path / "run/out") if name.startswith((".", "note"))] == ["note.txt"]


def test_a_rename_that_fails_puts_the_old_output_back(write, tmp_path, monkeypatch):
    def fail(count):
        if count == failing:
            raise OSError(errno.EIO, "Input/output error")

    before, failing = fingerprint(tmp_path), 0
    calls = before_each_rename(monkeypatch, fail)
    while values_in(tmp_path / "run/out") == {OLD}:
        assert fingerprint(tmp_path) == before
        failing += 1
        calls.clear()
        try:
            write(NEW, code=6)
        except AssertionError:
            assert len(calls) < failing  # it got through
    assert failing > 1 and values_in(tmp_path / "run/out") == {NEW}


def test_a_kill_at_any_rename_deletes_nothing_and_leaves_no_mix(write, tmp_path, monkeypatch):
    before = set(fingerprint(tmp_path / "run/out").values())
    calls = before_each_rename(monkeypatch, lambda count: shutil.copytree(tmp_path / "run/out", tmp_path / f"k{count}"))
    write(NEW)
    for count in range(1, len(calls) + 1):
        try:
            values = values_in(tmp_path / f"k{count}")
        except CheckpointError:
            assert write.kind in ("universal", "shards")
            values = {OLD}
        assert values == {NEW} or (values == {OLD} and before <= set(fingerprint(tmp_path / f"k{count}").values()))


def test_a_replaced_checkpoint_leaves_none_of_its_derived_files(tmp_path):
    model = torch.nn.Linear(2, 2)
    unified_ckpt.save(tmp_path / "new", model)
    unified_ckpt.save(tmp_path / "out", model, torch.optim.SGD(model.parameters()), gather_optimizer=True)
    (tmp_path / "out/notes.pt").touch()
    command("convert", tmp_path / "new", tmp_path / "out", "--force")
    assert [path.name for path in (tmp_path / "out").glob("*.pt")] == ["notes.pt"]
