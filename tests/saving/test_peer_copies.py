"""Copies of each rank's file on other nodes. A node is a working directory, so every rank gives the same path."""

import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout
from tests.support.faults import (
    MANIFEST,
    advance,
    data_file,
    flip,
    names_in,
    no_space,
    on_nodes,
    restore,
    resumed_step,
    save_steps,
    scheduled_engine,
    watched_calls,
)
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, logged
from tests.support.trainers import fit
from unified_ckpt import CorruptCheckpointError, OptionError, RankError, StorageError
from unified_ckpt.comm.pairs import PairLinks
from unified_ckpt.storage import LocalStore


def ranks_in(save):
    return sorted(int(path.stem[-5:]) for path in Path(save).glob("unified-*/rank-*"))


def model(seed):
    """Its first weight is in rank 0's file, and takes two reads of 32 blocks."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2048, 2048, bias=False), torch.nn.Linear(3, 3))


def assert_loads(path, seed, dtype=torch.float32):
    loaded = model(99).to(dtype)
    unified_ckpt.load(path, loaded)
    assert all(map(torch.equal, loaded.parameters(), model(seed).to(dtype).parameters()))


def move_to(node):
    node.mkdir(exist_ok=True)
    os.chdir(node)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")

    def work():
        connected, gloo = [], dist.ProcessGroupGloo
        engine = scheduled_engine(Layout(3, 2), 1)
        dist.ProcessGroupGloo = lambda *args: connected.append(args[2]) or gloo(*args)
        with logged() as warnings:
            states = save_steps(engine, "run", 2, peer_copies=1, keep_last=1)
            states |= save_steps(engine, "run", 1, peer_copies=1, keep_last=1, async_save=True)
        return states, connected, warnings

    return folder, *on_nodes(folder, "abc", work)[0]


def test_each_file_is_on_the_next_node_too_and_retention_takes_the_copies(saved):
    folder, _, connected, warnings = saved
    for node, ranks in {"a": [0, 2], "b": [0, 1], "c": [1, 2]}.items():
        assert names_in(folder / node / "run") == ["global_step3", "latest"]
        assert ranks_in(folder / node / "run/global_step3") == ranks
        assert (folder / node / "run/global_step3" / MANIFEST).exists()
    own, copy = (data_file(folder / node / "run/global_step3", 0) for node in "ab")
    assert own.read_bytes() == copy.read_bytes()
    assert connected == [2, 2] and warnings == []  # one connection for each neighbour serves all three saves


@pytest.mark.parametrize("survivors, stage", [(["cb", "ac", "ba"], 3), (["xcb", "axc", "bax"], 2)])
@pytest.mark.slow
def test_any_node_may_be_lost_and_the_next_save_has_its_copies_again(saved, tmp_path, survivors, stage):
    for nodes in survivors:
        restore(saved[0], tmp_path / nodes)

    def work():
        for seed, nodes in enumerate(survivors, 2):
            move_to(tmp_path / nodes / nodes[dist.get_rank()])
            engine = scheduled_engine(Layout(len(nodes), stage), seed)
            assert resumed_step(engine, "run", saved[1]) == 3
            save_steps(engine, "run", 1, peer_copies=1, keep_last=1)
            assert names_in("run") == ["global_step4", "latest"] and len(ranks_in("run/global_step4")) == 2

    on_nodes(tmp_path, survivors[0], work)


@pytest.mark.slow
def test_trainer_goes_on_without_the_first_node_and_every_node_has_the_small_files(tmp_path):
    settings = {"save_steps": 1, "save_total_limit": 1, "unified_checkpoint_config": {"peer_copies": 1}}
    first = on_nodes(tmp_path, "ab", lambda: fit("run", "zero2", stop=2, **settings))[0]
    own, peers = (tmp_path / node / "run/checkpoint-2" for node in "ab")
    assert names_in(tmp_path / "b/run") == ["checkpoint-2"]
    assert set(names_in(own)) - set(names_in(peers)) == {"model.safetensors"}
    assert (own / "trainer_state.json").read_text() == (peers / "trainer_state.json").read_text()
    resumed = on_nodes(tmp_path, "cb", lambda: fit("run", "zero2", resume=True, stop=3, **settings))[0]
    assert_same_state(resumed.states["start"], first.states[2])
    assert names_in(tmp_path / "b/run") == names_in(tmp_path / "c/run") == ["checkpoint-3"]


@pytest.mark.slow
@pytest.mark.parametrize("in_memory, dtype", [(True, torch.float32), (False, torch.float64)])
def test_each_block_comes_from_a_copy_in_which_it_is_good(tmp_path, monkeypatch, in_memory, dtype):
    """Bytes go from a mapping straight into place, or through a bucket on both sides."""
    monkeypatch.setattr(LocalStore, "in_memory", lambda store: in_memory)

    def damaged(places):
        """What a load says with these bytes of rank 0's file flipped, by node."""
        own = data_file("run", 0) if ranks_in("run").count(0) else None
        for at in places.get(Path.cwd().name, ()):
            flip(own, at)
        dist.barrier()
        with logged() as warnings:
            try:
                assert_loads("run", 1, dtype)
            except CorruptCheckpointError as error:
                warnings.append(f"failed: {error}")
        for at in places.get(Path.cwd().name, ()):
            flip(own, at)
        return warnings

    def work():
        unified_ckpt.save("run", model(1), peer_copies=1)
        megabyte = 1 << 20
        said = [
            damaged({"a": [megabyte]}),
            damaged({"a": [100], "b": [-3]}),  # the header, and the table of checksums
            damaged({"a": [megabyte, 3 * megabyte], "b": [2 * megabyte, 4 * megabyte]}),
            damaged({"a": [megabyte, 3 * megabyte], "b": [3 * megabyte + 1]}),
        ]

        def unreadable(call, path):
            if call == "preadv" and "rank-" in path:
                raise OSError(5, "Input/output error")

        with watched_calls(tmp_path / "a", unreadable):
            return [*said, damaged({})]

    one, index, interleaved, both, bad_disk = (sum(said, []) for said in zip(*on_nodes(tmp_path, "abc", work)))  # noqa: RUF017
    assert len(one) == 1 and "rank-00000.safetensors is damaged" in one[0] and "on rank 0's node" in one[0]
    for warnings, cause in ((index, "its index"), (interleaved, "the block"), (bad_disk, "Input/output error")):
        assert any(cause in warning for warning in warnings) and not any("failed" in warning for warning in warnings)
    assert sum(w.startswith("failed") and "rank-00000.safetensors is damaged" in w for w in both) == 3


@pytest.mark.slow
def test_with_too_few_nodes_or_a_shared_folder_it_keeps_what_it_can_and_says_so_once(tmp_path):
    def work():
        with logged() as warnings:
            for name in ("first", "second"):
                unified_ckpt.save(name, model(1), peer_copies=2)
                unified_ckpt.save(tmp_path / "shared" / name, model(1), peer_copies=1, async_save=True).wait()
        assert ranks_in("second") == ranks_in(tmp_path / "shared/second") == [0, 1, 2]
        refusals = [
            error_of(unified_ckpt.save, "third", model(1), peer_copies=count) for count in (-1, True, dist.get_rank())
        ]
        assert all(kind is OptionError and "peer_copies" in message for kind, message in refusals)
        return warnings

    (few, shared), *others = on_nodes(tmp_path, "aab", work)
    assert "needs 3 nodes, and the job has 2" in few and "shared storage" in shared and others == [[], []]


@pytest.mark.slow
def test_a_node_with_no_room_for_a_copy_fails_the_save_and_the_next_one_works(tmp_path):
    def full(call, path):
        if call == "pwrite" and os.path.getsize(path) >= 8 << 20:
            no_space()

    def work():
        unified_ckpt.save("run", model(1), peer_copies=1)
        with watched_calls(tmp_path / "b", full) if dist.get_rank() else nullcontext():
            kind, message = error_of(unified_ckpt.save, "run", model(2), peer_copies=1)
        assert kind is StorageError and "rank-00000.safetensors: No space" in message
        assert ranks_in("run") == [0, 1]
        assert_loads("run", 1)
        unified_ckpt.save("run", model(3), peer_copies=1)
        assert_loads("run", 3)

    on_nodes(tmp_path, "ab", work)


@pytest.mark.slow
def test_a_peer_that_dies_during_a_copy_leaves_the_previous_save_whole(tmp_path):
    def dies():
        engine = scheduled_engine(Layout(3, 2), 1)
        states = save_steps(engine, "run", 1, peer_copies=1, keep_last=1)
        if dist.get_rank() == 1:
            PairLinks.receive = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        advance(engine)
        error = error_of(engine.save_unified("run", peer_copies=1, keep_last=1, async_save=True, timeout=2).wait)
        return states, error

    (states, (kind, message)), dead, _ = on_nodes(tmp_path, "abc", dies, may_die=60)
    assert dead is None and kind is RankError and "rank 1" in message
    shutil.rmtree(tmp_path / "b")
    assert on_nodes(tmp_path, "ca", lambda: resumed_step(scheduled_engine(Layout(2, 2), 2), "run", states)) == [1, 1]
