"""Folders on mounts that offer less than a disk does."""

import errno
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.support.ranks import error_of
from unified_ckpt import CorruptCheckpointError, StorageError
from unified_ckpt.storage import LocalStore, local, open_store

DATA = random.Random(0).randbytes(40 * 4096 + 5)


def mount(monkeypatch, folder, kind):
    monkeypatch.setattr(local, "BUFFER_BYTES", 4096)
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(folder), fstype=kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


def failing(number):
    def call(*args):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("kind", ["fuse", "fuse.gcsfuse", "9p"])
def test_a_mounted_bucket_gets_each_file_in_order(kind, tmp_path, monkeypatch):
    def append_only(descriptor, data, offset):
        writers.add(threading.get_ident())
        threading.Event().wait(0.001)  # lets another thread overtake, if there is one
        assert offset == os.fstat(descriptor).st_size
        return pwrite(descriptor, data, offset)

    pwrite, writers = os.pwrite, set()
    (tmp_path / "volume").mkdir()
    (tmp_path / "link").symlink_to("volume")
    mount(monkeypatch, tmp_path / "volume", kind)
    monkeypatch.setattr(os, "pwrite", append_only)
    open_store(tmp_path / "link").write("run/file", DATA)
    assert (tmp_path / "volume/run/file").read_bytes() == DATA
    assert len(writers - {threading.get_ident()}) == 1


def test_a_disk_gets_several_writes_at_once(tmp_path, monkeypatch):
    def together(descriptor, data, offset):
        if offset < 3 * 4096:
            barrier.wait(60)
        return pwrite(descriptor, data, offset)

    pwrite, barrier = os.pwrite, threading.Barrier(3)
    mount(monkeypatch, tmp_path, "xfs")
    monkeypatch.setattr(os, "pwrite", together)
    open_store(tmp_path).write("file", DATA)
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM])
def test_a_mount_with_no_rename_is_refused_and_left_as_it_was(number, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", failing(number))
    store = open_store(tmp_path / "new/run")
    kind, message = error_of(store.check_writable)
    assert kind is StorageError and store.location in message and "s3://" in message
    assert not os.listdir(tmp_path)
    assert "s3://" in error_of(store.write, "file", b"data")[1]


def test_a_folder_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    kind, message = error_of(open_store(tmp_path / "file/run").check_writable)
    assert kind is StorageError and "Not a directory" in message


def test_many_nodes_probe_one_folder_while_another_tidies_it(tmp_path):
    (tmp_path / "mine").touch()
    with ThreadPoolExecutor(8) as pool:
        calls = [open_store(tmp_path / "new/run").check_writable, open_store(tmp_path).tidy] * 100
        list(pool.map(lambda call: call(), calls))
    assert os.listdir(tmp_path) == ["mine"]


@pytest.mark.parametrize("stale", [0, 3, 50])
def test_a_small_file_is_read_whole_whatever_size_the_mount_remembers(stale, tmp_path, monkeypatch):
    (tmp_path / "latest").write_bytes(b"global_step1000")
    monkeypatch.setattr(LocalStore, "size", lambda self, name: stale)
    store = open_store(tmp_path)
    assert (store.read("latest", 99), store.read("deleted", 99)) == (b"global_step1000", None)
    assert error_of(store.read, "latest", 14)[0] is CorruptCheckpointError


def test_a_file_that_is_being_replaced_reads_as_the_old_or_the_new(tmp_path):
    store, versions = open_store(tmp_path), [b"step9", b"global_step1000"]
    store.write("latest", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.write("latest", data) for data in versions * 25])
        while not writing.done():
            assert store.read("latest", 99) in versions
        writing.result()
