"""Trainer's saves to `local_dir`: what is resumed, what they must never hold up, and when they go."""

import os
import shutil
import signal
import threading
from collections import namedtuple
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

import unified_ckpt
from tests.lost_nodes import soak
from tests.support.engines import Layout, make_engine
from tests.support.faults import MANIFEST, data_file, flip, no_space, on_nodes, watched_calls
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import opened_state
from tests.support.trainers import assert_same_run, fit, merged, run_trainer
from unified_ckpt.manager import fast_room
from unified_ckpt.manager.registry import registry
from unified_ckpt.saving import snapshot
from unified_ckpt.saving.background import OPTIONAL
from unified_ckpt.saving.host_memory import Room, host_memory

SETTINGS = {"max_steps": 8, "per_device_train_batch_size": 6}


class Crash(Exception):
    pass


class Script(TrainerCallback):
    """Calls `at[step]` as that step begins, when the fast save of the step before has ended."""

    def __init__(self, at, waits):
        self.at, self.waits = at, waits

    def on_step_begin(self, args, state, control, **_):
        if self.waits and (pending := registry.unsettled(OPTIONAL)):
            assert pending.ends_within(100)
        self.at.get(state.global_step + 1, lambda: None)()


def crash():
    raise Crash


def job(at=(), options=(), backend="plain", during=nullcontext, waits=True, **settings):
    """On one rank, in the working directory. None if it crashes."""
    config = {"local_dir": "fast", "auto_resume": True} | dict(options)
    defaults = {
        "before": lambda trainer: trainer.add_callback(Script(dict(at), waits)),
        "after": lambda trainer: dict(getattr(trainer, "fast_saves", {})),
        "unified_checkpoint_config": {key: value for key, value in config.items() if value is not None},
        "seed_of_model": 2 if os.path.exists("out") else 1,
    }
    with suppress(Crash), during():
        return fit(settings.pop("folder", "out"), backend, **SETTINGS | defaults | settings)


def launch(*args, **kwargs):
    return run_ranks(1, job, *args, **kwargs)[0]


def first_step(*args, **kwargs):
    """Of a launch that is stopped after it."""
    record = launch(*args, before=lambda trainer: trainer.add_callback(StopAtOnce()), **kwargs)
    return min(record.samples), "\n".join(record.warnings)


class StopAtOnce(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = True


def steps_in(pattern):
    return sorted(int(path.parent.name.split("-")[1]) for path in Path().glob(f"{pattern}/checkpoint-*/{MANIFEST}"))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_trainer(1, tmp_path_factory.mktemp("stock"), "plain", unified_checkpoint=False, **SETTINGS)


def test_a_crash_loses_only_the_step_under_way(unbroken):
    Path("fast").mkdir()
    Path("fast/mine.txt").write_text("not the run's")
    assert launch({6: crash}, save_total_limit=1) is None
    assert (steps_in("out"), steps_in("fast/*")) == ([3], [5])
    assert [path.suffix for path in Path().glob("fast/*/checkpoint-5/*") if path.is_file()] == [".json"]
    resumed = launch(save_total_limit=2)
    assert_same_run(resumed, unbroken, after=5, tolerance=0)
    assert_same_state(resumed.states["end"], unbroken.states["end"])
    assert "out/checkpoint-3 (step 3) is older" in resumed.warnings[0]
    # The recorder has a state for each call of `on_save`.
    assert [step for step in resumed.states if isinstance(step, int)] == steps_in("out") == [6, 8]
    assert resumed.extra == {"saved": 2, "skipped": 0, "failed": 0}
    assert os.listdir("fast") == ["mine.txt"]


@pytest.mark.slow
def test_what_another_run_or_branch_left_is_never_resumed():
    launch({6: crash})
    for name in ("out", "fast"):
        shutil.copytree(name, f"{name}.kept")

    def after(meanwhile):
        """The node with the fast folder is away in the meantime."""
        shutil.rmtree("out")
        shutil.rmtree("fast")
        shutil.copytree("out.kept", "out")
        meanwhile()
        shutil.copytree("fast.kept", "fast", dirs_exist_ok=True)
        return first_step()

    def go_back():
        launch({4: crash}, {"auto_resume": False}, resume="out/checkpoint-3")

    def train_without():
        launch(options={"local_dir": None, "auto_resume": None}, resume=True, stop=4)

    def train_as_stock():
        shutil.rmtree("out/checkpoint-3")
        launch({3: crash}, {"local_dir": None, "auto_resume": None}, save_steps=2, unified_checkpoint=False)

    assert after(lambda: None)[0] == 6
    cases = [(lambda: shutil.rmtree("out"), 1), (go_back, 4), (train_without, 5), (train_as_stock, 3)]
    for meanwhile, expected in cases:
        step, said = after(meanwhile)
        assert step == expected and "checkpoint-5, which is of another run or of a branch" in said


@pytest.mark.slow
def test_a_script_that_names_its_last_checkpoint_still_gets_the_fast_save():
    launch({5: crash})
    assert first_step(resume="out/checkpoint-3")[0] == 5
    step, said = first_step(options={"auto_resume": False}, resume="out/checkpoint-3")
    assert step == 4 and "Deleted" in said


@pytest.mark.slow
def test_a_damaged_fast_save_is_passed_over_even_with_no_durable_one():
    launch({3: crash})
    flip(data_file(next(Path().glob("fast/*/checkpoint-2")), 0))
    step, said = first_step()
    assert step == 1 and "rank-00000.safetensors is damaged" in said


def held_up(folder, gate):
    """Background commits under the folder wait for the gate."""
    stock = unified_ckpt.saving.claims.claim_commit

    def claim_commit(data, *args):
        if f"/{folder}/" in data.location and threading.current_thread() is not threading.main_thread():
            assert gate.wait(100)
        return stock(data, *args)

    unified_ckpt.saving.claims.claim_commit = claim_commit


def test_fast_saves_go_on_beside_a_slow_durable_one_and_share_its_snapshot(unbroken):
    def work():
        gate, copied, copy_range = threading.Event(), [], snapshot.copy_range
        held_up("out", gate)
        snapshot.copy_range = lambda *args, **kwargs: copied.append(args[2].nbytes) or copy_range(*args, **kwargs)
        seen = {}

        def look():
            seen[len(seen) + 2] = steps_in("out"), steps_in("fast/*"), sum(copied)
            copied.clear()
            assert not list(Path().glob("fast/*/*/*.safetensors"))

        at = {3: look, 4: look, 5: look, 6: lambda: (look(), gate.set())}
        job(at, {"async_save": True}, before=lambda trainer: no_on_save(trainer).add_callback(Script(at, True)))
        return seen

    seen = run_ranks(1, work)[0]
    assert [found[:2] for found in seen.values()] == [([], [2]), ([], [3]), ([], [4]), ([], [5])]
    assert 0 < seen[3][2] < 1.5 * data_file("out/checkpoint-3", 0).stat().st_size
    assert_same_state(opened_state("out/checkpoint-3"), unbroken.states[3], skip=["live/"])


def no_on_save(trainer):
    """Training waits for each durable save that a callback might read."""
    del type(trainer.callback_handler.callbacks[-1]).on_save
    return trainer


@pytest.mark.slow
def test_a_durable_save_that_a_kill_cut_short_is_made_after_the_next_step(unbroken):
    def killed():
        held_up("out", threading.Event())
        at = {5: lambda: os.kill(os.getpid(), signal.SIGKILL)}
        job(at, {"async_save": True}, before=lambda trainer: no_on_save(trainer).add_callback(Script(at, True)))

    run_ranks(1, killed, may_die=0.1)
    assert (steps_in("out"), steps_in("fast/*")) == ([], [4])
    assert_same_run(launch(), unbroken, after=4, tolerance=0)
    assert steps_in("out") == [5, 6, 8]


@pytest.mark.slow
def test_a_save_in_flight_on_one_rank_makes_all_skip_the_next(tmp_path):
    def work():
        gate = threading.Event()
        if dist.get_rank() == 1:
            held_up("fast", gate)

        def release():
            gate.set()
            assert registry.unsettled(OPTIONAL).ends_within(100)

        return job({4: release}, backend="ddp", waits=False, max_steps=5, folder=tmp_path / "out")

    records = on_nodes(tmp_path, "ab", work)
    assert [record.extra for record in records] == [{"saved": 2, "skipped": 2, "failed": 0}] * 2
    assert "The fast save of step 2 is skipped" in records[0].warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
def test_a_fast_folder_that_fills_up_on_one_node_only_warns(tmp_path, background):
    def work():
        full = []

        def filling():
            return watched_calls(tmp_path / "b/fast", lambda name, path: full and name == "pwrite" and no_space())

        at = {3: lambda: full.append(True), 7: full.clear}
        options = {"async_save": background, "peer_copies": 1}
        return job(at, options, "zero2", filling, folder=tmp_path / "out", seed_of_model=1)

    record = merged(on_nodes(tmp_path, "ab", work))
    assert record.extra == {"saved": 3, "skipped": 0, "failed": 4}
    (said,) = [warning for warning in record.warnings if "No space left" in warning]
    assert "Training goes on" in said
    for step in (3, 6, 8):
        assert_same_state(opened_state(f"out/checkpoint-{step}"), record.states[step], skip=["live/"])


@pytest.mark.slow
@pytest.mark.parametrize("short_of", ["mount", "memory", "folder"])
def test_saves_that_do_not_fit_are_named_at_the_start_and_never_begun(short_of, monkeypatch):
    if short_of == "mount":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "total free")(10**5, 10**5))
    elif short_of == "memory":
        monkeypatch.setattr(fast_room, "host_memory", lambda: Room(free=10**7, total=10**8))
    else:
        Path("fast").write_text("a file")
    record = launch(max_steps=2)
    assert record.extra["saved"] == 0 and steps_in("out") == [2]
    cause = {"mount": "2 saves of", "memory": "of this node's memory", "folder": "Cannot write in"}[short_of]
    assert "no fast saves" in record.warnings[0] and cause in record.warnings[0]


@pytest.mark.parametrize(
    "membership, folder, names",
    [
        ("0::/job/step", "", ["memory.max", "memory.current", "inactive_file"]),
        (
            "4:memory:/job/step\n0::/",
            "memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_the_limit_of_a_cgroup_above_the_process_counts(tmp_path, membership, folder, names):
    (tmp_path / "membership").write_text(membership)
    for group, limit in [("job", "1000"), ("job/step", "max")]:
        (path := tmp_path / folder / group).mkdir(parents=True)
        (path / names[0]).write_text(limit)
        (path / names[1]).write_text("700")
        (path / "memory.stat").write_text(f"shmem 200\n{names[2]} 100\n")
    assert host_memory(tmp_path / "membership", tmp_path) == Room(free=400, total=1000)


@pytest.mark.slow
def test_the_fast_folder_outlives_a_preemption():
    def preempt():
        os.kill(os.getpid(), signal.SIGTERM)
        # Transformers' handler asks for the checkpoint from a timer.
        for timer in (thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)):
            timer.join()

    launch({5: preempt}, enable_jit_checkpoint=True)
    assert (steps_in("out"), steps_in("fast/*")) == ([3, 5], [5])


@pytest.mark.slow
@pytest.mark.parametrize("strategy, durable", [("epoch", [5, 8]), ("no", [])])
def test_other_save_strategies_and_a_longer_interval(unbroken, strategy, durable):
    launch({8: crash}, {"local_save_steps": 3}, save_strategy=strategy)
    assert steps_in("fast/*") == [6]
    assert_same_run(launch(options={"local_save_steps": 3}, save_strategy=strategy), unbroken, after=6, tolerance=0)
    # The first step after a resume is saved at once, which restores the copies of a lost node.
    assert (steps_in("out"), steps_in("fast/*")) == (durable, [] if durable else [7])


def test_setups_that_cannot_work_are_refused_before_the_first_step():
    class Keeper(Trainer):
        def _save_rng_state(self, folder):
            super()._save_rng_state(folder)

    class KeeperBeside(Trainer):
        def _save_checkpoint(self, *args):
            super()._save_checkpoint(*args)

        def train(self, **kwargs):
            return super().train(**kwargs)

    def engine():
        with logged() as warnings:
            make_engine(Layout(1, 1, config={"unified_checkpoint": {"local_dir": "fast"}}))
        return warnings[0]

    def work():
        return [
            engine(),
            error_of(job, options={"local_dir": "$TMPDIR/fast"}, backend="ddp")[1],
            error_of(job, trainer_class=KeeperBeside, backend="ddp")[1],
            error_of(job, options={"local_dir": "memory://fast"})[1],
            error_of(job, options={"local_save_steps": 0}, backend="none")[1],
            error_of(job, trainer_class=Keeper)[1],
            error_of(unified_ckpt.save, "run", None, local_dir="fast")[1],
        ]

    causes = ["'local_dir' is an option of Trainer", "has not expanded", "KeeperBeside._save_checkpoint"]
    causes += ["memory", "'local_save_steps'", "Keeper._save_rng_state", "'local_dir' is an option of Trainer"]
    for message, cause in zip(run_ranks(1, work)[0], causes):
        assert cause in message


@pytest.mark.slow
def test_a_short_run_of_the_soak():
    counts, _ = soak(3, seed=1, shrink=True)
    assert sum(count for what, count in counts.items() if what.endswith("steps")) == 3
