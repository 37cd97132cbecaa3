"""Kills a random rank at a random moment of a save, over and over, and checks every resume against a replay.

python -m tests.soak --saves 200
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tests import conftest  # noqa: F401  (sets up the environment before torch reads it)

# isort: split
import torch.distributed as dist

from tests.support.engines import Layout
from tests.support.faults import on_nodes, watched_calls
from tests.support.oracle import assert_same_state
from tests.support.parts import ActorCritic
from tests.support.ranks import logged, run_ranks
from unified_ckpt.storage import memory, open_store

MOST_SAVES_A_LIFE = 4


def replay(layout, steps):
    """The state after each step of a run that is never saved."""
    job = ActorCritic(layout, layout, 0)
    return {job.advance(): job.state() for _ in range(steps)}


class Life:
    """One launch of the job: resume, check, and save until a rank is killed. What happens goes into a journal.

    The job has an actor, a critic and an average of the actor's weights, which must come back from one save.
    """

    def __init__(self, layout, folder, journal, states, options, seconds, seed):
        self.layout, self.folder, self.journal, self.states, self.options = layout, folder, journal, states, options
        self.seconds, self.seed, self.chance = seconds, seed, random.Random(seed)
        self.victim = self.chance.randrange(layout.world)

    def note(self, event, value):
        with self.journal.open("a") as file:
            file.write(json.dumps([event, value]) + "\n")

    def run(self, first, last, unharmed):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch prints a trace for each lost peer
            job = ActorCritic(self.layout, self.layout, 0 if first else self.seed)
            if not first:
                with logged() as said:
                    step = job.load(self.folder)[1]["step"]
                assert_same_state(job.state(), self.states[step])
                self.note("resumed", step)
                assert not [warning for warning in said if "for the checkpoint before it" in warning], said
            if first:
                return [self.save(job, gather_optimizer=True) for _ in range(MOST_SAVES_A_LIFE)][-1]
            if last:
                return self.save(job, keep_last=1, gather_optimizer=False)
            for _ in range(unharmed):
                self.save(job, keep_last=1)
            dist.barrier()
        except Exception:
            self.note("failed", traceback.format_exc())
            raise
        for attempt in range(MOST_SAVES_A_LIFE):
            # The moment may lie past the end of the save. The last attempt's cannot.
            with self.armed(surely=attempt == MOST_SAVES_A_LIFE - 1):
                self.save(job)

    def save(self, job, **fixed):
        step, pick = job.advance(), self.chance.choice
        varied = {
            "tag": pick([None, "a", "a", "b"]),
            "keep_last": pick([1, 2]),
            "gather_optimizer": pick([False, True]),
        }
        self.note("begun", step)
        self.start()
        began = time.monotonic()
        saved = job.save(self.folder, client_state={"step": step}, **varied | self.options | fixed)
        if self.options.get("async_save"):
            job.advance()
        saved.wait()
        self.note("saved", step)
        return time.monotonic() - began

    def start(self):
        """Called as a save begins."""

    def die(self, how):
        self.note("killed", how)
        os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def armed(self, surely):
        """Kill by the clock, or ahead of a system call: the clock seldom finds the gaps between two renames."""
        # Late moments are favoured: early in a save nothing has been written yet.
        by_clock, moment = self.chance.random() < 0.5 or "://" in self.folder, self.chance.random() ** 0.6
        mine, calls = dist.get_rank() == self.victim, itertools.count()
        timer = threading.Timer(0 if surely else moment * self.seconds, self.die, ["by the clock"])
        self.start = timer.start if mine and (by_clock or surely) else lambda: None
        fatal = int(moment * (12 if self.victim else 130)) if mine and not by_clock else None
        with watched_calls("", lambda name, path: next(calls) == fatal and self.die(f"before {name}")):
            yield
        timer.cancel()
        if mine and surely:
            timer.join()


def soak(saves, seed=0, layout=None, folder="run", separate_disks=False, options=None, in_memory=False):
    """Returns counts of what happened. A relative `folder` is inside a temporary one."""
    layout, chance, counts = layout or Layout(2, 2), random.Random(seed), Counter()
    nodes = list("abcdefgh"[: layout.world] if separate_disks else "a" * layout.world)
    safe = begun = seconds = 0
    copies = min((options or {}).get("peer_copies", 0), len(set(nodes)) - 1)
    # Saves before the kill: one makes a lost node's copies again, and two leave memory to write over.
    unharmed = 2 if in_memory else min(copies, 1)
    states = run_ranks(layout.world, replay, layout, (saves + 2) * (MOST_SAVES_A_LIFE + unharmed) * 2, seconds=1800)[0]
    even_small_files_reused = patch.object(memory, "_LEAST_BYTES", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None) as work, even_small_files_reused:
        for number in range(saves + 2):
            first, last = number == 0, number == saves + 1
            journal = Path(work, f"journal-{number}")
            life = Life(layout, folder, journal, states, options or {}, seconds, chance.randrange(1, 1 << 30))
            chance.shuffle(nodes)
            # The others live on for a moment, as they do until a launcher notices.
            results = on_nodes(Path(work), nodes, life.run, first, last, unharmed, may_die=not (first or last) and 0.2)
            seconds = seconds or results[0]
            events = {}
            for event, value in map(json.loads, journal.read_text().splitlines()):
                events.setdefault(event, []).append(value)
            assert "failed" not in events, events["failed"][0]
            assert first or last or "killed" in events, f"life {number} ended, but not by a kill: {events}"
            if not first:
                (step,) = set(events["resumed"])
                assert safe <= step <= begun, f"life {number} resumed at {step}; a save of step {safe} had returned"
                if number > 1:
                    counts["resumed from the killed save" if step == begun else "resumed from the one before"] += 1
                safe = step
            safe, begun = max([safe, *events.get("saved", [])]), max(events["begun"])
            counts.update(f"killed {how}" for how in events.get("killed", [])[:1])
            for node in chance.sample(nodes, 0 if last else copies):
                shutil.rmtree(Path(work, node))
                counts["nodes lost"] += 1
        roots = [folder] if "://" in folder else {Path(work, node, folder) for node in nodes}
        left = [name for root in roots for name in _files(open_store(root)) if "_spare-" not in name]
    # A data file for each rank, and on each disk a manifest, `latest` and the marker.
    assert len(left) == layout.world * (1 + copies) + 3 * len(roots), f"leftovers after a clean save: {left}"
    return counts


def _files(store):
    for name, size in store.entries().items():
        yield from _files(store.child(name)) if size is None else [store.path(name)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--saves", type=int, default=200, help="how many saves to kill")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 3, 4, 6])
    parser.add_argument("--stage", type=int, default=2, choices=range(4))
    parser.add_argument("--folder", default="run", help="an empty folder or URL; a temporary one by default")
    parser.add_argument("--separate-disks", action="store_true", help="a folder for each rank, shuffled at each launch")
    parser.add_argument("--in-memory", action="store_true", help="put the temporary folder in /dev/shm")
    parser.add_argument("--options", type=json.loads, help="more options for each save, as JSON")
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # torch has one for each launch of DeepSpeed
    if ("://" in args.folder or os.path.isabs(args.folder)) and open_store(args.folder).entries():
        parser.error(f"{args.folder} is not empty, and the soak deletes checkpoints.")
    layout = Layout(args.ranks, args.stage)
    counts = soak(args.saves, args.seed, layout, args.folder, args.separate_disks, args.options, args.in_memory)
    for what, count in sorted(counts.items()):
        print(f"{count:5} {what}")
    print(f"All {args.saves} resumes equal the replay.")


if __name__ == "__main__":
    main()
