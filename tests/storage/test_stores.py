"""Every kind of store keeps the same promises."""

import os
import random
import sys
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import botocore.retryhandler
import fsspec
import pytest

from tests.support.buckets import Proxy
from tests.support.faults import no_space
from tests.support.ports import free_port
from tests.support.ranks import error_of, run_ranks
from unified_ckpt import CorruptCheckpointError, OptionError, StorageError
from unified_ckpt.storage import open_store, remote

slow = pytest.mark.slow
PART = 5 << 20  # the least that S3 takes
LARGE = random.Random(0).randbytes(2 * PART + 12345)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(remote, "PART_BYTES", PART)


@pytest.fixture(params=["tmp_path", *(pytest.param(f"{kind}_url", marks=slow) for kind in ("s3", "oss", "gs"))])
def store(request):
    return open_store(request.getfixturevalue(request.param)).child("run [1]*")


def test_files_round_trip_and_show_only_once_published(store):
    assert (store.entries(), store.size("a"), store.read("a", 9)) == ({}, None, None)
    store.write("a+b %20#?é", b"old")
    store.write("deep/empty", b"")
    with store.writing("a+b %20#?é", len(LARGE)) as sink:
        for start in range(0, len(LARGE), 3_000_001):
            sink.write(memoryview(LARGE)[start : start + 3_000_001])
        assert store.read("a+b %20#?é", 9) == b"old"
    assert store.entries() == {"a+b %20#?é": len(LARGE), "deep": None}
    assert (store.size("deep"), store.read("deep/empty", 9)) == (None, b"")
    buffer = memoryview(bytearray(PART + 2))
    store.read_into("a+b %20#?é", PART - 1, buffer)
    assert buffer == LARGE[PART - 1 : 2 * PART + 1]
    assert store.child("deep").parent()[0].entries() == store.entries()
    for _ in range(2):
        store.remove("deep/empty")
    assert store.child("deep").entries() == {}


def test_short_and_missing_files_are_damage(store):
    store.write("short", b"12345")
    for name, offset, said in [("short", 3, "truncated"), ("short", 9, "truncated"), ("gone", 0, "missing")]:
        kind, message = error_of(store.read_into, name, offset, memoryview(bytearray(4)))
        assert kind is CorruptCheckpointError and f"{store.path(name)} is {said}" in message


def test_a_probe_leaves_nothing(store):
    store.check_writable()
    assert store.entries() == {} and not os.path.exists(store.location)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(store):
    store.write("file", b"old")
    with pytest.raises(ZeroDivisionError), store.writing("file", len(LARGE)) as sink:
        sink.write(LARGE)
        raise ZeroDivisionError
    assert store.entries() == {"file": 3}


def test_work_beside_the_sync_comes_before_the_file_shows(store):
    store.write("file", b"old")
    with pytest.raises(ZeroDivisionError), store.writing("file", len(LARGE), lambda: 1 / 0) as sink:
        sink.write(LARGE)
    assert store.entries() == {"file": 3}
    seen = []
    with store.writing("file", len(LARGE), lambda: seen.append(store.size("file"))) as sink:
        sink.write(LARGE)
    assert seen == [3] and store.read("file", len(LARGE)) == LARGE


def test_a_sync_that_fails_while_other_work_runs_publishes_nothing(tmp_path, monkeypatch):
    store, both = open_store(tmp_path), threading.Barrier(2, timeout=60)
    store.write("file", b"old")

    def fsync(descriptor):
        both.wait()
        no_space()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(StorageError, match="file: No space left"), store.writing("file", 3, both.wait) as sink:
        sink.write(b"new")
    assert store.entries() == {"file": 3} and store.read("file", 3) == b"old"


def test_tidy_drops_what_a_dead_writer_left_and_nothing_else(store):
    store.write("notes.unified-tmp", b"mine")
    sink = store.create("file", len(LARGE))
    sink.write(LARGE)
    sink.finish()
    store.tidy(only="another")
    assert len(store.entries()) > 1
    store.tidy()
    assert store.entries() == {"notes.unified-tmp": 4}


@slow
def test_only_our_own_unfinished_uploads_are_aborted(s3_url, s3_server):
    store = open_store(s3_url)
    s3_server.client.create_multipart_upload(Bucket="runs", Key=store.key("theirs"))
    sinks = [store.create(name, len(LARGE)) for name in ("failed", "dead")]
    for sink in sinks:
        sink.write(LARGE[:PART])
        sink.finish()
    assert len(s3_server.uploads(s3_url)) == 3
    sinks[0].abort()
    assert len(s3_server.uploads(s3_url)) == 2
    store.tidy()
    assert (s3_server.uploads(s3_url), s3_server.objects(s3_url)) == ([store.key("theirs")], {})


@slow
def test_parts_grow_so_that_any_file_fits_in_the_limit(s3_url, s3_server, monkeypatch):
    monkeypatch.setattr(remote, "_MOST_PARTS", 2)
    open_store(s3_url).write("file", LARGE)
    assert s3_server.client.head_object(Bucket="runs", Key=open_store(s3_url).key("file"))["ETag"].endswith('-2"')


@slow
def test_more_parts_than_one_request_can_compose(gs_url, monkeypatch):
    monkeypatch.setattr(remote, "PART_BYTES", 10)
    store = open_store(gs_url)
    store.write("file", LARGE[:705])
    assert (store.entries(), store.read("file", 999)) == ({"file": 705}, LARGE[:705])


@slow
@pytest.mark.parametrize("kind", ["s3", "oss", "gs"])
def test_an_unchanged_object_is_removed_by_its_version(kind, request):
    store = open_store(request.getfixturevalue(f"{kind}_url"))
    assert store.version("file") is None
    store.write("file", b"old")
    version = store.version("file")
    assert store.remove_version("file", version) and store.entries() == {}
    assert store.remove_version("file", version)


@slow
def test_an_object_that_was_replaced_is_not_removed(s3_url):
    store = open_store(s3_url)
    store.write("file", b"old")
    version = store.version("file")
    store.write("file", b"new")
    assert not store.remove_version("file", version) and store.read("file", 9) == b"new"


@slow
@pytest.mark.parametrize("fault", ["answer", "unknown"], ids=["the answer is lost", "the server takes no condition"])
def test_a_conditional_delete_gets_through(fault, s3_url, s3_server, monkeypatch):
    faults = [fault]
    with Proxy(s3_server.port, lambda line: faults.pop() if faults and line.startswith("DELETE") else None) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        store = open_store(s3_url)
        store.write("file", b"old")
        assert store.remove_version("file", store.version("file"))
    assert not faults and not s3_server.objects(s3_url)


@slow
def test_a_listing_longer_than_a_page_is_whole(s3_url, s3_server):
    store, names = open_store(s3_url), [f"rank-{n:05d}" for n in range(1003)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: s3_server.client.put_object(Bucket="runs", Key=store.key(name)), names))
    assert store.entries() == dict.fromkeys(names, 0)


@slow
def test_lost_requests_and_answers_are_retried(s3_url, s3_server, monkeypatch):
    faults = {"partNumber=1": "request", "partNumber=2": "answer", "POST ?uploadId": "answer", "GET /file ": "body"}

    def rule(line):
        return next((faults.pop(f) for f in list(faults) if all(word in line for word in f.split(" "))), None)

    with Proxy(s3_server.port, rule) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        store = open_store(s3_url)
        store.write("file", LARGE)
        assert store.read("file", len(LARGE)) == LARGE
    assert len(proxy.cuts) == 4
    assert (s3_server.objects(s3_url), s3_server.uploads(s3_url)) == ({"file": len(LARGE)}, [])


@slow
@pytest.mark.parametrize("fault", ["busy", "answer"])
def test_an_outage_is_retried_for_longer_than_the_client_would(fault, s3_url, s3_server, monkeypatch):
    def rule(line):
        requests.append(line)
        return fault if len(requests) <= 8 else None

    def wait(base, growth_factor, attempts):
        limits.append(growth_factor ** (attempts - 1))
        return 0.001

    requests, limits = [], []
    monkeypatch.setattr(botocore.retryhandler, "delay_exponential", wait)
    with Proxy(s3_server.port, rule) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        open_store(s3_url).write("file", b"data")
    assert s3_server.read(f"{s3_url}/file") == b"data"
    assert fault == "answer" or sum(limits) > 4 * 60  # aiohttp repeats a dropped request by itself too


@slow
def test_a_missing_bucket_and_wrong_credentials_are_not_retried(s3_url, s3_server, monkeypatch):
    requests = []
    with Proxy(s3_server.port, requests.append) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert error_of(open_store("s3://absent/run").entries)[0] is StorageError
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "Check the credentials" in error_of(open_store(s3_url).check_writable)[1]
    assert len(requests) == 2


@slow
def test_credentials_limited_to_a_prefix_need_nothing_outside_it(s3_url, s3_server, monkeypatch):
    def rule(line):
        inside = f"{folder}/" in urllib.parse.unquote(line)
        return None if inside and not (line.startswith("HEAD") and "absent" in line) else "denied"

    folder = s3_url.rpartition("/")[2]
    with Proxy(s3_server.port, rule) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        store = open_store(s3_url)
        store.check_writable()
        store.write("file", LARGE)
        store.write("absent-not", b"kept from us")
        assert store.read("absent", 9) is None and store.entries()["file"] == len(LARGE)
        for call in (store.parent()[0].entries, lambda: store.read("absent-not", 99)):
            kind, _ = error_of(call)
            assert issubclass(kind, PermissionError) and issubclass(kind, StorageError)


@slow
def test_the_users_retry_settings_go_over_ours(s3_url, monkeypatch):
    Path(os.environ["AWS_CONFIG_FILE"]).write_text("[default]\nretry_mode = adaptive\n")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    client = open_store(s3_url).service.fs
    assert client.s3.meta.config.retries == {"mode": "adaptive", "total_max_attempts": 2}
    assert client.session.get_config_variable("metadata_service_num_attempts") > 1


@slow
@pytest.mark.parametrize("algorithm", ["SHA256", "CRC32", "SHA1"])
def test_an_upload_with_a_checksum_algorithm_completes(algorithm, s3_url, s3_server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}})
    open_store(s3_url).write("file", LARGE)
    assert s3_server.read(f"{s3_url}/file") == LARGE


@slow
def test_cloud_storage_deletes_parts_as_it_composes_even_if_its_answer_is_lost(gs_url, monkeypatch):
    def call(method, path, *args, **options):
        if not path.endswith("/compose"):
            deleted_later.extend(args[1:] if method == "DELETE" else ())
            return real(method, path, *args, **options)
        real(method, path, *args, **options)
        # The emulator does not know the flag.
        for part in options["json"]["sourceObjects"] if options["json"].get("deleteSourceObjects") else ():
            real("DELETE", "b/{}/o/{}", "runs", part["name"])
        return real(method, path, *args, **options)  # the client's retry

    monkeypatch.setattr(remote, "PART_BYTES", 10)
    store, deleted_later = open_store(gs_url), []
    real = store.service.fs.call
    monkeypatch.setattr(store.service.fs, "call", call)
    monkeypatch.setattr(store.service.fs, "rm_file", lambda path: call("DELETE", "b/{}/o/{}", *path.split("/", 1)))
    store.write("file", LARGE[:345])
    assert (store.entries(), store.read("file", 999)) == ({"file": 345}, LARGE[:345])
    assert [name for name in deleted_later if ".part" in name] == []


@slow
def test_a_store_works_on_both_sides_of_a_fork(s3_url):
    store = open_store(s3_url)
    store.write("file", b"data")
    assert run_ranks(1, store.read, "file", 9, seconds=60) == [b"data"]


@slow
def test_a_missing_bucket_is_named(gs_url, s3_url):
    for url in ("gs://absent/a", "s3://absent/a"):
        kind, message = error_of(open_store(url).entries)
        assert kind is StorageError and "Create the bucket 'absent'" in message


@slow
def test_an_endpoint_that_is_down_is_named(s3_url, monkeypatch):
    with Proxy(free_port(), lambda line: None) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        kind, message = error_of(open_store(s3_url).entries)
    assert kind is StorageError and proxy.endpoint in message


@pytest.mark.parametrize("spelt", ["s3://b/x/y", " S3://b//x/./y/ ", "s3://b/x/y/\n", Path("s3://b/x/y")])
def test_urls_as_people_type_them(spelt):
    assert open_store(spelt).location == "s3://b/x/y"


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter2@b/x",
        "s3://id:hun/hunter2@b/x",
        "s3://b/x?Signature=hunter2",
        "ftp://id:hunter2@b",
        "s3://",
        "s3://b/../x",
    ],
)
def test_bad_urls_are_refused_without_repeating_secrets(url):
    kind, message = error_of(open_store, url)
    assert kind is OptionError and "hunter2" not in message


@pytest.mark.parametrize("scheme, module", [("s3", "s3fs"), ("oss", "s3fs"), ("gs", "gcsfs.core")])
def test_a_missing_extra_is_named(scheme, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("OSS_ENDPOINT", "127.0.0.1")
    kind, message = error_of(open_store, f"{scheme}://b/x")
    assert kind is StorageError and f'pip install "unified_ckpt[{scheme}]"' in message


def test_oss_needs_an_endpoint(monkeypatch):
    monkeypatch.delenv("OSS_ENDPOINT", raising=False)
    assert error_of(open_store, "oss://b/x")[1].startswith("oss:// URLs need OSS_ENDPOINT")


def test_files_and_folders_get_the_umask(tmp_path):
    before = os.umask(0o002)
    try:
        open_store(tmp_path).write("a/b", b"x")
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("a", "a/b")] == [0o775, 0o664]


def test_the_folder_above_is_found_through_links_as_the_system_finds_it(tmp_path):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    above, name = open_store(f"{tmp_path}/link/../run/").parent()
    above.child(name).write("file", b"x")
    assert (tmp_path / "real/run/file").read_bytes() == b"x"
    assert open_store(f"{tmp_path}/link/..").parent()[1] == "real"
