"""A load from a list of places takes the newest save that is whole in any of them."""

import os
import shutil
import threading

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.manager.launches import in_child
from tests.support.engines import Layout
from tests.support.faults import (
    MANIFEST,
    data_file,
    flip,
    names_in,
    on_nodes,
    resumed_step,
    save_steps,
    scheduled_engine,
)
from tests.support.ranks import error_of, logged
from unified_ckpt import CheckpointNotFoundError, CorruptCheckpointError, OptionError
from unified_ckpt.saving import claims
from unified_ckpt.storage import LocalStore

PLACES = ["fast", "durable"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launch(resume=None, saves=(), **options):
    """One process, which resumes and then makes saves such as "fast/7". Returns what it resumed and what it said."""

    def work():
        model, outcome = torch.nn.Linear(2, 2), None
        with logged() as said:
            try:
                outcome = resume and unified_ckpt.load(resume, model)[1]["name"]
            except CheckpointNotFoundError:
                outcome = "afresh"
            except unified_ckpt.CheckpointError as error:
                return error, said
            for name in saves:
                step = int(name.partition("/")[2])
                unified_ckpt.save(name, model, client_state={"name": name}, step=step, **{"keep_last": 9} | options)
        return outcome, "\n".join(said)

    return in_child(work)


def test_the_newest_is_taken_from_either_place_and_the_log_says_why():
    launch(saves=["durable/5", "fast/7"])
    for places in (PLACES, PLACES[::-1]):
        taken, said = launch(places)
        assert taken == "fast/7" and "Resuming from fast/7 (step 7)" in said and "durable/5 (step 5) is older" in said
    launch(PLACES, ["durable/8"])
    assert launch(tuple(PLACES))[0] == "durable/8"


def test_a_fallback_goes_through_the_places_in_the_order_of_the_run(tmp_path):
    launch(saves=["fast/4", "durable/5", "fast/6"])
    for damaged, expected in [("fast/6", "durable/5"), ("durable/5", "fast/4")]:
        flip(data_file(tmp_path / damaged, 0), at=20)
        taken, said = launch(PLACES)
        assert taken == expected and f"Passing over {damaged}" in said
    flip(data_file(tmp_path / "fast/4", 0), at=20)
    error, _ = launch(PLACES)
    assert isinstance(error, CorruptCheckpointError)
    assert all(name in str(error) for name in ("fast/4", "durable/5", "fast/6"))


@pytest.mark.parametrize("away", [False, True])
def test_a_run_that_went_back_does_not_jump_to_the_branch_that_it_left(away):
    launch(saves=["durable/5", "durable/10", "fast/12"])
    if away:
        shutil.move("fast", "away")
    launch("durable/5", ["durable/6"])
    if away:
        shutil.move("away", "fast")
    taken, said = launch(PLACES)
    assert taken == "durable/6" and "fast/12 (step 12) is on a branch that the run has left" in said


def test_what_a_resume_passed_over_is_left_behind_in_every_place(tmp_path):
    launch(saves=["durable/5", "fast/9"])
    file = data_file(tmp_path / "fast/9", 0)
    file.rename(tmp_path / "away")
    assert launch(PLACES, ["durable/6"])[0] == "durable/5"
    (tmp_path / "away").rename(file)
    assert launch(PLACES, ["fast/7"], keep_last=1)[0] == "durable/6"
    assert names_in("fast") == ["7"]


def test_a_run_that_started_afresh_beside_another_is_the_newer():
    launch(saves=["fast/1000"])
    launch(saves=["fast/1", "durable/2"])
    assert launch(["fast/1", "durable"])[0] == "durable/2"
    launch(saves=["other/500"])
    taken, said = launch(["other", "durable"])
    assert taken == "other/500" and "is not known to be of the same run, and has a lower step" in said


def test_a_run_starts_afresh_only_if_no_place_has_ever_had_a_save():
    assert launch(PLACES, ["fast/1", "durable/2"])[0] == "afresh"
    shutil.rmtree("durable/2")
    assert launch(PLACES)[0] == "fast/1"
    shutil.rmtree("fast")
    error, _ = launch(PLACES)
    assert isinstance(error, CorruptCheckpointError) and "durable/_unified_run.json" in str(error)


def test_of_two_copies_the_earlier_place_is_read():
    launch(saves=["durable/5"])
    shutil.copytree("durable", "fast")
    for places in (PLACES, PLACES[::-1]):
        path = in_child(lambda places=places: unified_ckpt.load(places, torch.nn.Linear(2, 2))[0])
        assert path == f"{places[0]}/5"


def test_a_save_to_memory_does_not_wait_for_a_slow_durable_one(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "in_memory", lambda store: "/fast" in os.path.abspath(store.location))

    def work():
        model, gate, claim_commit = torch.nn.Linear(2, 2), threading.Event(), claims.claim_commit

        def slow(data, rank):
            assert "/durable/" not in data.location or gate.wait(60)
            claim_commit(data, rank)

        claims.claim_commit = slow
        unified_ckpt.save("durable/1", model, step=1, async_save=True)
        for step in (2, 3):
            unified_ckpt.save(f"fast/{step}", model, step=step, async_save=True, keep_last=1).wait()
        committed = [path.parent.name for path in tmp_path.glob(f"*/*/{MANIFEST}")]
        gate.set()
        return committed, unified_ckpt.open("durable").step

    assert in_child(work) == (["3"], 1)


@pytest.mark.parametrize("places", [[], ["fast", None], ["fast", ["durable"]]])
def test_a_bad_list_is_refused(places):
    assert error_of(unified_ckpt.load, places, torch.nn.Linear(2, 2))[0] is OptionError


@pytest.mark.slow
def test_nodes_come_back_in_another_order_and_number_or_not_at_all(tmp_path):
    places = ["memory", tmp_path / "durable"]

    def train():
        engine = scheduled_engine(Layout(2, 2), 1)
        return save_steps(engine, places[1], 1) | save_steps(engine, places[0], 2, keep_last=1)

    def resume():
        engine = scheduled_engine(Layout(dist.get_world_size(), 3), 2)
        uneven = error_of(engine.load_unified, places[: 1 + dist.get_rank()])
        by_tag = resumed_step(engine, places, states, tag="global_step1")
        with logged() as said:
            return resumed_step(engine, places, states), by_tag, uneven[0], "\n".join(said)

    states = on_nodes(tmp_path, "ab", train)[0]
    assert [result[:3] for result in on_nodes(tmp_path, "cba", resume)] == [(3, 1, OptionError)] * 3
    step, _, _, said = on_nodes(tmp_path, "cb", resume)[0]
    assert step == 1 and "rank-00000.safetensors is missing" in said and "memory has no whole save" in said
