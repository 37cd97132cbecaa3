"""Trainer's model files, written by many ranks: they are stock's, they are verified, and a failure leaves none."""

import inspect
import json
import random
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import PreTrainedModel

import unified_ckpt
from benchmarks import scale
from tests.support import models
from tests.support.faults import MANIFEST, flip, no_space
from tests.support.ranks import error_of, run_ranks
from tests.support.trainers import fit
from unified_ckpt import CorruptCheckpointError, StorageError
from unified_ckpt.exporters import outputs
from unified_ckpt.exporters.outputs import TensorGroup, safetensors_output, stored_range, stored_slabs
from unified_ckpt.format.torch_file import Streamed
from unified_ckpt.fragment import Key
from unified_ckpt.saving import shared_files
from unified_ckpt.storage import LocalStore, local, remote

SETTINGS = {"max_steps": 1, "save_steps": 1}
BACKGROUND = {"unified_checkpoint_config": {"async_save": True}}


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(shared_files, "LEAST_SHARE_BYTES", 1000)
    monkeypatch.setattr(local, "BUFFER_BYTES", 4096)


def lower_the_shard_size(size):
    """As if this release of Transformers had that default."""
    method = inspect.unwrap(PreTrainedModel.save_pretrained)
    names = list(inspect.signature(method).parameters)
    names = [name for name in names if name != "kwargs"][-len(method.__defaults__) :]
    method.__defaults__ = tuple(size if name == "max_shard_size" else d for name, d in zip(names, method.__defaults__))


def ranges_written(folder, backend, store_class=LocalStore, **settings):
    with mock.patch.object(store_class, "write_range", autospec=True, side_effect=store_class.write_range) as write:
        fit(folder, backend, **SETTINGS, **settings)
    return [(call.args[1], call.args[4]) for call in write.call_args_list]


def assert_same_model_files(ours, stock):
    names = sorted(path.name for path in stock.glob("model*"))
    assert sorted(path.name for path in ours.glob("model*")) == names
    for name in names:
        if name.endswith(".json"):
            assert (
                json.loads((ours / name).read_text())["weight_map"]
                == json.loads((stock / name).read_text())["weight_map"]
            )
        else:
            torch.testing.assert_close(load_file(ours / name), load_file(stock / name), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [models.llama, models.mixtral])
def test_many_ranks_write_stocks_files(tmp_path, make_model):
    def work():
        lower_the_shard_size("2KB")
        settings = {"make_model": make_model}
        fit(tmp_path / "stock", "ddp", unified_checkpoint=False, **SETTINGS, **settings)
        written = {"background": ranges_written(tmp_path / "background", "ddp", **settings, **BACKGROUND)}
        written["one machine"] = ranges_written(tmp_path / "one machine", "ddp", **settings)
        with (
            mock.patch.object(socket, "gethostname", lambda: f"machine-{dist.get_rank()}"),
            mock.patch.object(shared_files, "_LEAST_MACHINES_WHEN_LIVE", 3),
        ):
            written["many machines"] = ranges_written(tmp_path / "many machines", "ddp", **settings)
        with mock.patch.object(local, "_file_system", lambda folder: "fuse.rclone"):
            written["mounted bucket"] = ranges_written(tmp_path / "mounted bucket", "ddp", **settings, **BACKGROUND)
        # The last rank's mount does not show the others' files yet.
        entries = LocalStore.entries
        with mock.patch.object(LocalStore, "entries", lambda store: {} if dist.get_rank() == 2 else entries(store)):
            written["stale"] = ranges_written(tmp_path / "stale", "ddp", **settings, **BACKGROUND)
        return written

    by_rank = run_ranks(3, work)
    stock = tmp_path / "stock" / "checkpoint-1"
    assert len(list(stock.glob("model-*"))) > 2
    for case in by_rank[0]:
        folder = tmp_path / case / "checkpoint-1"
        assert_same_model_files(folder, stock)
        unified_ckpt.open(folder).verify()
        assert not list(folder.glob(".*"))
    for written in by_rank:
        assert written["background"] and written["many machines"] and not written["one machine"]
        assert {start for _, start in written["mounted bucket"]} == {0}


def test_one_file_in_ranges_is_verified_and_a_failed_writer_leaves_nothing(tmp_path):
    def work():
        written = ranges_written(tmp_path / "run", "zero3", bf16=True, **BACKGROUND)
        fit(tmp_path / "by one", "zero3", bf16=True, **SETTINGS)
        store = local._LocalSink._store

        def full(sink, *arguments):
            if dist.get_rank() == 1 and sink._path.endswith("model.safetensors"):
                with local.explained("write", sink._path):
                    no_space()
            store(sink, *arguments)

        with mock.patch.object(local._LocalSink, "_store", full):
            return written, error_of(fit, tmp_path / "full", "zero3", bf16=True, **SETTINGS, **BACKGROUND)

    (first, error), (second, other_error) = run_ranks(2, work)
    assert first == [("model.safetensors", 0)] and second[0][1] > 0
    assert error == other_error and error[0] is StorageError and "No space left" in error[1]
    assert not [path for path in (tmp_path / "full").rglob("*") if path.is_file()]
    folder = tmp_path / "run" / "checkpoint-1"
    file = folder / "model.safetensors"
    assert file.read_bytes() == (tmp_path / "by one" / "checkpoint-1" / "model.safetensors").read_bytes()
    # A reader of format 1 finds nothing that it would take for damage.
    manifest = json.loads((folder / MANIFEST).read_text())
    assert manifest["version"] == 1 and {*map(tuple, manifest["derived"].values())} == {("size", "digest")}
    unified_ckpt.open(folder).verify()
    for at in (100, file.stat().st_size - 1):
        flip(file, at)
        with pytest.raises(CorruptCheckpointError, match="safetensors does not match"):
            unified_ckpt.open(folder).verify()
        flip(file, at)


@pytest.mark.slow
@pytest.mark.parametrize("bucket", ["s3_url", "gs_url"])
def test_ranks_upload_parts_of_one_object(tmp_path, bucket, request, monkeypatch):
    url = request.getfixturevalue(bucket)
    monkeypatch.setattr(remote, "PART_BYTES", 5 << 20)

    def make_model():
        return models.llama(hidden_size=512, intermediate_size=1536)

    def work():
        config = {"async_save": True, "remote_dir": url}
        fit(tmp_path / "by one", "ddp", make_model=make_model, **SETTINGS)
        return ranges_written(
            tmp_path / "run", "ddp", remote.RemoteStore, make_model=make_model, unified_checkpoint_config=config
        )

    assert all(run_ranks(2, work))
    unified_ckpt.open(f"{url}/checkpoint-1").verify()
    store = unified_ckpt.storage.open_store(f"{url}/checkpoint-1")
    assert store.read("model.safetensors", 1 << 30) == (tmp_path / "by one/checkpoint-1/model.safetensors").read_bytes()
    assert not [name for name in store.entries() if name.startswith(".")]


def test_any_range_is_those_bytes_of_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "WINDOW_BYTES", 256)
    model = torch.nn.Sequential(torch.nn.Linear(7, 33), torch.nn.Linear(33, 5))
    unified_ckpt.save(tmp_path / "saved", model)
    source = unified_ckpt.open(tmp_path / "saved")._source
    streamed = {name: Streamed(tuple(t.shape), torch.bfloat16, Key(name)) for name, t in model.state_dict().items()}
    turned = {"turned": torch.empty(33, 5, dtype=torch.bfloat16, device="meta")}
    groups = [TensorGroup({name: tensor}) for name, tensor in streamed.items()]
    groups.insert(1, TensorGroup({"odd": torch.arange(3, dtype=torch.uint8), "given": torch.randn(4)}))
    groups.insert(
        3, TensorGroup(turned, {"w": streamed["1.weight"]}, lambda inputs: {"turned": inputs["w"].T.contiguous()})
    )
    output, whole = safetensors_output("model", groups, {}), bytearray()
    output.render(whole.extend, stored_slabs(source, output.wanted))
    draw = random.Random(0)
    for _ in range(100):
        start, stop = sorted(draw.sample(range(len(whole) + 1), 2))
        assert b"".join(map(bytes, stored_range(source, output, start, stop))) == whole[start:stop]


def test_no_rank_of_a_thousand_writes_more_than_a_twentieth_of_a_70b_model(monkeypatch):
    monkeypatch.undo()
    assert scale.largest_share_of_the_model_file(1024) <= 0.05
