"""Whole jobs against a real S3 server."""

import io
import os
import signal
import sys
from collections import Counter
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import unified_ckpt
from tests.support import models
from tests.support.buckets import SECRET, Proxy
from tests.support.engines import Layout, assert_continues, make_engine, resume_run, save_run
from tests.support.faults import MANIFEST, advance, resumed_step, save_steps, scheduled_engine, whole_state
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import SAMPLES, command, opened_state, report, stock_run
from unified_ckpt import CorruptCheckpointError, StorageError
from unified_ckpt.storage import open_store, remote

pytestmark = pytest.mark.slow
MARKER = "_unified_run.json"


@pytest.fixture(autouse=True)
def nothing_local(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PART_BYTES", 5 << 20)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    assert not os.listdir(), "a URL was taken for a folder"


def large():
    """A model of which each of two ranks writes more than one part."""
    return models.Odd(vocabulary=140_000)


def flaky(every):
    """Cuts the first try of each part and ranged read, in each way in turn, and of each completion."""
    tries, ways = Counter(), iter(["request", "answer"] * 999)

    def rule(line):
        tries[line] += 1
        if "uploadId" in line and (tries[line] == 1 or every) and not line.startswith("DELETE"):
            return "answer" if line.startswith("POST") else "request" if every else next(ways)
        return "body" if line.startswith("GET") and "rank-" in line and tries[line] % 3 == 1 else None

    return rule


def test_a_run_reshards_through_a_bucket_that_drops_connections(s3_url, s3_server, monkeypatch):
    with Proxy(s3_server.port, flaky(every=False)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        save_run(Layout(1, 2), s3_url, save={"tag": "old"})
        unbroken = save_run(Layout(2, 2), s3_url, large, save={"keep_last": 1, "gather_optimizer": True})
        assert_continues(resume_run(Layout(3, 3), s3_url, large, used=False), unbroken, 1e-4)
    assert {way for way, _ in proxy.cuts} == {"request", "answer", "body"}
    names = sorted(os.path.basename(key) for key in s3_server.objects(s3_url))
    assert names == [MARKER, "latest", "optimizer.pt", "rank-00000.safetensors", "rank-00001.safetensors", MANIFEST]
    assert not s3_server.uploads(s3_url)
    gathered = torch.load(io.BytesIO(s3_server.read(f"{s3_url}/global_step3/optimizer.pt")))
    assert torch.equal(gathered["state"]["embed.weight"]["exp_avg"], unbroken.state["exp_avg/embed.weight"])


def test_an_upload_that_never_gets_through_is_aborted_and_the_last_save_stands(s3_url, s3_server, monkeypatch):
    small, big = torch.nn.Linear(2, 2), torch.nn.Linear(2000, 1000)
    unified_ckpt.save(s3_url, small)
    before = s3_server.objects(s3_url)
    with Proxy(s3_server.port, flaky(every=True)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        first, second = run_ranks(2, error_of, unified_ckpt.save, s3_url, big)
    assert first == second and first[0] is StorageError and "safetensors" in first[1]
    assert (s3_server.objects(s3_url), s3_server.uploads(s3_url)) == (before, [])
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    assert torch.equal(unified_ckpt.open(s3_url).weights["weight"], small.weight)


def test_a_killed_upload_is_aborted_by_the_next_job(s3_url, s3_server):
    def die_before_completing():
        remote._Multipart.publish = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        unified_ckpt.save(f"{s3_url}/dead", torch.nn.Linear(2000, 1000))

    run_ranks(1, die_before_completing, may_die=True)
    assert len(s3_server.uploads(s3_url)) == 1
    run_ranks(1, lambda: save_steps(scheduled_engine(Layout(1, 2), 1), s3_url, 1))
    assert not s3_server.uploads(s3_url) and not [key for key in s3_server.objects(s3_url) if "dead" in key]


def test_overwriting_retention_and_fallback(s3_url, s3_server):
    def damage():
        (key,) = [key for key in s3_server.objects(s3_url) if key.startswith("b/") and "rank-00001" in key]
        data = bytearray(s3_server.read(f"{s3_url}/{key}"))
        data[len(data) // 2] ^= 1
        s3_server.client.put_object(Bucket="runs", Key=f"{s3_url[10:]}/{key}", Body=bytes(data))
        return key

    def save():
        engine = scheduled_engine(Layout(2, 2), 1)
        return {k: v for tag in "xabb" for k, v in save_steps(engine, s3_url, 1, tag=tag, keep_last=2).items()}

    def resume():
        engine = scheduled_engine(Layout(2, 1), 2)
        return error_of(engine.load_unified, s3_url, "b"), resumed_step(engine, s3_url, states)

    states = run_ranks(2, save)[0]
    found = Counter(key.partition("/")[0] for key in s3_server.objects(s3_url))
    assert found == {"a": 3, "b": 3, "latest": 1, MARKER: 1}
    key = damage()
    for (kind, message), step in run_ranks(2, resume):
        assert kind is CorruptCheckpointError and f"{s3_url}/{key}" in message and step == 2


@pytest.mark.parametrize("service", ["gs_url", "oss_url"])
def test_the_other_services_keep_and_reshard_a_run(request, service):
    url = request.getfixturevalue(service)
    states = run_ranks(2, lambda: save_steps(scheduled_engine(Layout(2, 2), 1), url, 2, keep_last=1))[0]
    assert run_ranks(1, lambda: resumed_step(scheduled_engine(Layout(1, 3), 2), url, states)) == [2]
    assert not open_store(url).child("global_step1").size(MANIFEST)


@pytest.mark.parametrize("service", ["s3_url", "gs_url", "oss_url"])
def test_a_background_save_to_a_bucket_holds_its_own_step(request, service):
    def save():
        engine = scheduled_engine(Layout(2, 2), 1)
        states = {advance(engine): whole_state(engine)}
        saved = engine.save_unified(url, client_state={"step": 1}, async_save=True, gather_optimizer=True)
        advance(engine)
        assert open_store(saved.wait().path).size("optimizer.pt")
        return states

    url = request.getfixturevalue(service)
    states = run_ranks(2, save)[0]
    assert run_ranks(1, lambda: resumed_step(scheduled_engine(Layout(1, 3), 2), url, states)) == [1]


def test_each_bad_setting_is_one_clear_error_and_the_job_saves_again(s3_url, s3_server):
    faults = {
        "SignatureDoesNotMatch": {"AWS_SECRET_ACCESS_KEY": "hunter2"},
        "InvalidAccessKeyId": {"AWS_ACCESS_KEY_ID": "unknown"},
        "Unable to locate credentials": {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
    }

    def work():
        engine = scheduled_engine(Layout(2, 2), 1)
        states = save_steps(engine, s3_url, 1)
        advance(engine)
        with logged() as warnings:
            errors = {"Create the bucket 'absent'": error_of(engine.save_unified, "s3://absent/run")}
            assert error_of(engine.load_checkpoint, "s3://absent/run")[0] is StorageError
            for cause, wrong in faults.items():
                with mock.patch.dict(os.environ, wrong):
                    errors[cause] = error_of(engine.save_unified, s3_url, "global_step1")
            with mock.patch.dict(sys.modules, {"s3fs": None} if dist.get_rank() else {}):
                errors["unified_ckpt[s3]"] = error_of(engine.save_unified, s3_url)
        assert not warnings
        assert resumed_step(engine, s3_url, states) == 1
        assert resumed_step(engine, s3_url, save_steps(engine, s3_url, 1)) == 2
        return errors

    first, second = run_ranks(2, work)
    assert first == second
    for cause, (kind, message) in first.items():
        print(message)
        assert (
            issubclass(kind, StorageError) and cause in message and "hunter2" not in message and SECRET not in message
        )
    assert not any(SECRET.encode() in s3_server.read(f"{s3_url}/{key}") for key in s3_server.objects(s3_url))


def test_every_command_takes_urls_through_dropped_connections(s3_url, s3_server, tmp_path, monkeypatch):
    state = stock_run(Layout(2, 3), tmp_path / "stock", large).state
    s3_server.copy_in(tmp_path / "stock", f"{s3_url}/stock")
    with Proxy(s3_server.port, flaky(every=False)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        command("convert", f"{s3_url}/stock", f"{s3_url}/unified")
        command("export", f"{s3_url}/unified", "--optimizer", f"{s3_url}/optimizer.pt", "--model", f"{s3_url}/model")
    assert proxy.cuts and not s3_server.uploads(s3_url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    exported = torch.load(io.BytesIO(s3_server.read(f"{s3_url}/optimizer.pt")))["state"]
    weights = safetensors.torch.load(s3_server.read(f"{s3_url}/model/model.safetensors"))
    for name in ("embed.weight", "conv.weight", "gain"):
        assert torch.equal(exported[name]["exp_avg_sq"], state[f"exp_avg_sq/{name}"])
        assert torch.equal(weights[name], state[f"weight/{name}"])
    command("verify", f"{s3_url}/unified")
    command("diff", f"{s3_url}/unified", tmp_path / "stock")
    assert report("inspect", f"{s3_url}/unified/")["step"] == 3
    assert "Create the bucket" in command("inspect", "s3://absent/run", code=6)


def test_every_importer_reads_from_a_bucket(s3_url, s3_server, tmp_path):
    def save_dcp():
        model = fully_shard(models.build(models.Odd, 1))
        optimizer = torch.optim.AdamW(models.two_groups(model))
        model(**models.batch(0))["loss"].backward()
        optimizer.step()
        dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer))), checkpoint_id=tmp_path / "dcp")

    run_ranks(2, save_dcp)
    models.build(models.llama, 1).save_pretrained(tmp_path / "model")
    samples = [path / "checkpoint" for path in sorted(SAMPLES.iterdir()) if (path / "checkpoint").exists()]
    for number, folder in enumerate([tmp_path / "dcp", tmp_path / "model", *samples]):
        s3_server.copy_in(folder, f"{s3_url}/{number}")
        assert_same_state(opened_state(f"{s3_url}/{number}"), opened_state(folder))
    command("convert", f"{s3_url}/0", f"{s3_url}/universal", "--to", "universal")
    command("diff", f"{s3_url}/universal", tmp_path / "dcp", "--weights-only")


def test_load_checkpoint_resumes_a_stock_checkpoint_from_a_bucket(s3_url, s3_server, tmp_path):
    def work():
        engine = make_engine(Layout(2, 2), seed=2)
        assert engine.load_checkpoint(f"{s3_url}/first-launch") == (None, None)
        engine.load_checkpoint(s3_url)
        return engine_state(engine)

    stock = stock_run(Layout(2, 2), tmp_path / "stock")
    s3_server.copy_in(tmp_path / "stock", s3_url)
    assert_same_state(run_ranks(2, work)[0], stock.state)
