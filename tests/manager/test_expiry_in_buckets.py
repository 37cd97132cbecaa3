"""A bucket has no rename, so an expiry takes several requests. A kill or another job may come between any two."""

import os
import signal
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.manager.launches import launch
from tests.support.faults import MANIFEST
from unified_ckpt.saving import deletion
from unified_ckpt.storage import open_store
from unified_ckpt.storage.services import S3

pytestmark = pytest.mark.slow


class Url(str):
    def __truediv__(self, name):
        return Url(f"{self}/{name}")


@contextmanager
def ahead_of(request, place, action):
    """Run `action` once, ahead of a request for a key that ends in `place`."""
    left, stock = [action], getattr(S3, request)

    def paused(service, key, *rest):
        if key.endswith(place) and left:
            left.pop()()
        return stock(service, key, *rest)

    with mock.patch.object(S3, request, paused):
        yield


def killed(request, place):
    return ahead_of(request, place, lambda: os.kill(os.getpid(), signal.SIGKILL))


def on_machine(name):
    return mock.patch("unified_ckpt.saving.claims._machine", lambda: name)


def folders(server, url):
    return sorted({key.partition("/")[0] for key in server.objects(url) if "/" in key})


@pytest.mark.parametrize(
    "moment", [("version", MANIFEST), ("put", "/dead"), ("delete_version", MANIFEST)], ids=lambda moment: moment[0]
)
def test_a_save_that_is_committed_under_an_expiring_name_stays(s3_url, moment):
    run = Url(s3_url)
    launch(run, saves=[1])
    other_job = ahead_of(*moment, lambda: launch(run, saves=[1]))
    assert launch(run, resume="", saves=[2], keep_last=1, during=[other_job])[0] == 1
    assert [launch(run, resume=f"step-{step}")[0] for step in (1, 2)] == [1, 2]


def test_a_save_that_is_committed_in_place_of_an_expiring_damaged_manifest_stays(s3_url):
    run = Url(s3_url)
    folder = open_store(run / "step-1")
    folder.write(MANIFEST, b"damaged")
    assert deletion.remove_damaged_manifest(folder, ()) and folder.entries() == {}

    folder.write(MANIFEST, b"damaged")
    with ahead_of("delete_version", MANIFEST, lambda: launch(run, saves=[1])):
        assert not deletion.remove_damaged_manifest(folder, ())
    assert launch(run, resume="step-1")[0] == 1


def test_a_killed_expiry_is_finished_though_the_saves_last_note_is_still_there(s3_url, s3_server):
    run = Url(s3_url)
    assert launch(run, saves=[1], during=[on_machine("gone"), killed("delete", "committing-0.json")]) is None
    assert launch(run, resume="", saves=[2], keep_last=1, during=[killed("delete", ".safetensors")]) is None
    assert folders(s3_server, run) == ["step-1", "step-2"]
    assert launch(run, resume="", saves=[3], keep_last=1) == (2, [])
    assert folders(s3_server, run) == ["step-3"]


def test_a_save_whose_expiry_was_killed_at_its_start_is_whole_and_expires_later(s3_url, s3_server):
    run = Url(s3_url)
    assert launch(run, saves=[1, 2], keep_last=1, during=[killed("delete_version", MANIFEST)]) is None
    assert [key for key in s3_server.objects(f"{run}/step-1") if key.endswith("/dead")]
    assert launch(run, resume="", saves=[3], keep_last=5) == (2, [])
    assert launch(run, resume="step-1")[0] == 1
    launch(run, resume="", saves=[4], keep_last=1)
    assert folders(s3_server, run) == ["step-4"]
