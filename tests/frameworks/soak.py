"""Kills one unchanged LLaMA-Factory command again and again, and restarts it on 1 to 3 ranks.

    python -m tests.frameworks.soak --kills 20

It must finish with the losses of a run that had the switch off and was never stopped.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import tests.conftest  # noqa: F401 (it sets the variables for CPUs)
from tests.frameworks import llamafactory
from tests.frameworks.jobs import TOLERANCE, losses_in
from unified_ckpt.format.manifest import MANIFEST

JOB = {"stage": "sft", "finetuning_type": "full", "dataset": "instructions", "learning_rate": 0.001}
SAVES = {"save_steps": 2, "save_total_limit": 2}
# More than a start gets through before it is killed.
STEPS_PER_KILL = 6
# About as often as a save and its retention can be seen to change the output folder.
CHANGES_PER_SAVE = 35


def wait_until(happened, process, interval):
    while not happened():
        assert process.poll() is None, "The job ended before it was killed. See its log."
        time.sleep(interval)


def listing(output):
    return {(folder, *sorted(files)) for folder, _, files in os.walk(output)}


def wait_for_a_moment(chance, process, log, output):
    """A moment of a save is counted in changes to the folder, since a clock would seldom hit one on a busy machine."""
    wait_until(lambda: "trainable params" in log.read_text(), process, 0.05)
    if chance.random() < 0.2:
        time.sleep(chance.uniform(0, 1))  # while it resumes, or in its first steps
        return
    for _ in range(chance.randint(1, 2 * CHANGES_PER_SAVE)):
        before = listing(output)
        wait_until(lambda before=before: listing(output) != before, process, 0.002)
    time.sleep(chance.uniform(0, 0.02))


def steps_in(output):
    """The steps of the committed checkpoints, and of the folders that a kill left half written or half deleted."""
    steps = {int(folder.name.split("-")[1]): (folder / MANIFEST).exists() for folder in output.glob("checkpoint-*")}
    return sorted(step for step in steps if steps[step]), sorted(step for step in steps if not steps[step])


def soak(folder, kills, switch, chance):
    workplace = llamafactory.workplace_in(folder)
    stock, ours, steps = folder / "stock", folder / "ours", (kills + 1) * STEPS_PER_KILL
    command = llamafactory.train_command(ours, **JOB, **SAVES, max_steps=steps)

    reached = in_a_save = 0
    for kill in range(1, kills + 1):
        # Until the first commit, nothing records the global batch.
        ranks = chance.randint(1, 3) if reached else 2
        log = folder / f"start-{kill}.log"
        with workplace.started(command, switch, log, **llamafactory.on_ranks(ranks)) as process:
            wait_for_a_moment(chance, process, log, ours)
        committed, unfinished = steps_in(ours)
        assert max(committed, default=0) >= reached, "A checkpoint was lost."
        reached = max(committed, default=0)
        in_a_save += bool(unfinished)
        print(f"Kill {kill}, on {ranks} ranks: committed {committed}, unfinished {unfinished}", flush=True)
    workplace.run(*command, switch=switch, **llamafactory.on_ranks(chance.randint(1, 3) if reached else 2))

    unbroken = llamafactory.train_command(stock, **JOB, save_steps=steps, max_steps=steps)
    workplace.run(*unbroken, **llamafactory.on_ranks(2))
    resumed, expected = (losses_in(output / f"checkpoint-{steps}") for output in (ours, stock))
    assert len(expected) == steps
    gap = max(abs(a - b) for a, b in zip(resumed, expected, strict=True))
    print(f"{in_a_save} of {kills} kills left an unfinished folder. Largest gap in {steps} losses: {gap:.1e}")
    assert gap < TOLERANCE
    assert steps_in(ours) == ([steps - 2, steps], [])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--switch", default="1", help="the value of UNIFIED_CHECKPOINT")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs and the checkpoints are in {scratch}", flush=True)
    soak(scratch, given.kills, given.switch, random.Random(given.seed))
