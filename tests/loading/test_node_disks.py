"""Nodes that each have a folder of their own. A node is a working directory, so every rank gives the same path."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout
from tests.support.faults import (
    MANIFEST,
    data_file,
    files_under,
    flip,
    names_in,
    on_nodes,
    restore,
    resumed_step,
    save_steps,
    scheduled_engine,
)
from tests.support.ranks import error_of, logged, run_ranks
from unified_ckpt import CorruptCheckpointError
from unified_ckpt.format import relay
from unified_ckpt.storage import LocalStore


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")

    def work():
        return save_steps(scheduled_engine(Layout(3, 2), 1), "run", 3, keep_last=2, gather_optimizer=True)

    return folder, on_nodes(folder, "aab", work)[0]


@pytest.fixture
def states(saved, tmp_path):
    restore(saved[0], tmp_path)
    return saved[1]


def test_each_node_keeps_its_own_ranks_files_and_applies_retention(saved):
    for node, files in {"a": ["rank-00000", "rank-00001"], "b": ["rank-00002"]}.items():
        run = saved[0] / node / "run"
        assert names_in(run) == ["global_step2", "global_step3", "latest"]
        assert sorted(path.stem for path in run.glob("global_step3/unified-*/*")) == files
        assert (run / "global_step3" / MANIFEST).exists()


@pytest.mark.parametrize("nodes, stage", [("ba", 2), ("cba", 3)])
def test_nodes_come_back_in_another_order_or_empty_and_save_again(states, tmp_path, nodes, stage):
    def work():
        engine = scheduled_engine(Layout(len(nodes), stage), 2)
        assert resumed_step(engine, "run", states) == 3
        later = save_steps(engine, "run", 1, tag="global_step3", keep_last=1, gather_optimizer=True)
        return resumed_step(engine, "run", later)

    assert on_nodes(tmp_path, nodes, work) == [4] * len(nodes)
    for rank, node in enumerate(nodes):
        names = {os.path.basename(name) for name in files_under(tmp_path / node)}
        assert names == {"latest", MANIFEST, f"rank-{rank:05d}.safetensors", *["optimizer.pt"] * (rank == 0)}


def test_a_lost_nodes_files_are_named(states, tmp_path):
    lost = data_file(tmp_path / "b/run/global_step3", 2).relative_to(tmp_path / "b")
    errors = on_nodes(tmp_path, "ca", lambda: error_of(scheduled_engine(Layout(2, 2), 2).load_unified, "run"))
    assert errors[0] == errors[1] and errors[0][0] is CorruptCheckpointError
    assert f"{lost} is missing" in errors[0][1] and "rank-00001" not in errors[0][1]


def test_damage_on_one_node_takes_all_back_to_the_save_before(states, tmp_path):
    flip(data_file(tmp_path / "b/run/global_step3", 2))

    def work():
        with logged() as warnings:
            return resumed_step(scheduled_engine(Layout(3, 2), 2), "run", states), warnings

    results = on_nodes(tmp_path, "bca", work)
    assert [step for step, _ in results] == [2, 2, 2] and "rank-00002.safetensors is damaged" in results[0][1][0]


def test_a_damaged_manifest_is_named_and_another_nodes_copy_is_used(states, tmp_path):
    flip(tmp_path / "a/run/global_step3" / MANIFEST)

    def work():
        with logged() as warnings:
            return resumed_step(scheduled_engine(Layout(2, 2), 2), "run", states), warnings

    (step, warnings), _ = on_nodes(tmp_path, "ab", work)
    assert step == 3 and f"run/global_step3/{MANIFEST} does not match" in warnings[0]


def test_a_commit_that_reached_one_node_counts_and_keeps_the_others_data(states, tmp_path):
    (tmp_path / "b/run/global_step3" / MANIFEST).unlink()
    (tmp_path / "b/run/latest").write_text("global_step2")

    def work():
        engine = scheduled_engine(Layout(2, 2), 2)
        steps = [resumed_step(engine, "run", states)]
        save_steps(engine, "run", 1, keep_last=2)
        return [*steps, resumed_step(engine, "run", states, tag="global_step3")]

    assert on_nodes(tmp_path, "ba", work) == [[3, 3]] * 2


def test_more_than_a_bucket_travels_in_several(tmp_path, monkeypatch):
    monkeypatch.setattr("unified_ckpt.loading.reshard._WORTH_SENDING", 1 << 40)
    monkeypatch.setattr(relay, "BUCKET_BYTES", relay.CHUNK_BYTES)

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(2500, 2001), torch.nn.Linear(3, 3))

    def work():
        moved, transferring, loaded = [], relay.transferring, model(2).double()  # a cast needs the bucket

        def watched(comm, *both_ways):
            moved.append(max(sum(len(data) for data, _ in transfers) for transfers in both_ways))
            return transferring(comm, *both_ways)

        relay.transferring = watched
        unified_ckpt.load("run", loaded)
        assert all(map(torch.equal, loaded.parameters(), model(1).double().parameters()))
        return moved

    on_nodes(tmp_path, "a", lambda: unified_ckpt.save("run", model(1)))
    for moved in on_nodes(tmp_path, "bac", work):
        assert max(moved) <= relay.CHUNK_BYTES and sum(moved) > 2500 * 2001 * 4


def test_one_node_lists_a_shared_folder_and_the_others_check_only_what_they_read(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "identity", lambda store: f"node {dist.get_rank()}")
    looks = []
    for name in ("entries", "size"):
        stock = getattr(LocalStore, name)
        monkeypatch.setattr(
            LocalStore, name, lambda store, *file, stock=stock: looks.append((store, *file)) or stock(store, *file)
        )

    def work():
        states = save_steps(scheduled_engine(Layout(4, 3), 1), tmp_path, 1)
        engine = scheduled_engine(Layout(4, 3), 2)
        looks.clear()
        resumed_step(engine, tmp_path, states)
        data = str(data_file(tmp_path / "global_step1", 0).parent)
        return [file[0] if file else "listing" for store, *file in looks if store.location == data]

    first, *others = run_ranks(4, work)
    assert first == ["listing"]
    for looked in others:
        assert "listing" not in looked and len(looked) == len(set(looked)) < 4


def test_a_node_with_every_file_serves_one_with_a_part_of_them(states, tmp_path):
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    cut_short = data_file(tmp_path / "b/run/global_step3", 2).with_name("rank-00001.safetensors")
    cut_short.write_bytes(b"half")
    assert on_nodes(tmp_path, "ab", lambda: resumed_step(scheduled_engine(Layout(2, 2), 2), "run", states)) == [3, 3]
