"""Kills a Trainer job at a random moment and takes one node's folder away, over and over, and checks each restart.

python -m tests.lost_nodes --kills 100
"""

import argparse
import hashlib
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
from collections import Counter, defaultdict
from pathlib import Path

from tests import conftest  # noqa: F401  (sets up the environment before torch reads it)

# isort: split
import torch.distributed as dist
from transformers import TrainerCallback

from tests.support import models
from tests.support.faults import MANIFEST, on_nodes
from tests.support.trainers import fit, run_trainer, trainer_state
from unified_ckpt.manager.registry import registry
from unified_ckpt.saving.background import OPTIONAL

# Every so many kills take all nodes.
ALL_LOST_EVERY = 11
SETTINGS = {"per_device_train_batch_size": 2, "max_steps": 2000, "learning_rate": 1e-3, "save_total_limit": 2}


def digest(state):
    """Of the whole weights and optimizer state, as the tests' own oracle gathers them."""
    found = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        found.update(name.encode() + tensor.double().numpy().tobytes())
    return found.hexdigest()


class Life(TrainerCallback):
    """One launch of the job. What happens goes into a journal. Without a `victim`, it stops after two steps."""

    def __init__(self, journal, victim, moment):
        self.journal, self.victim, self.moment = journal, victim, moment
        self.began = []

    def note(self, event, *values):
        with self.journal.open("a") as file:
            file.write(json.dumps([event, *values]) + "\n")

    def run(self, backend, output, seed, options):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch prints a trace for each lost peer
        try:
            settings = {"unified_checkpoint_config": options, "save_steps": 4, **SETTINGS}
            fit(output, backend, before=self.attach, seed_of_model=seed, **settings)
        except Exception:
            self.note("failed", traceback.format_exc())
            raise

    def attach(self, trainer):
        self.trainer, training_step = trainer, trainer.training_step
        trainer.add_callback(self)

        def watched(model, inputs, *rest):
            ids = inputs["input_ids"]
            self.note("samples", trainer.state.global_step + 1, (ids[:, 0] * models.VOCABULARY + ids[:, 1]).tolist())
            return training_step(model, inputs, *rest)

        trainer.training_step = watched

    def on_train_begin(self, args, state, control, **_):
        self.note("resumed", state.global_step, digest(trainer_state(self.trainer)))

    def on_step_begin(self, args, state, control, **_):
        self.note("begun", state.global_step + 1)
        self.began.append(time.monotonic())
        # Until the first save of a launch is whole, the copies that the last lost node held have not been made again.
        if len(self.began) == 3 and dist.get_rank() == self.victim:
            threading.Timer(self.moment * (self.began[2] - self.began[1]), self.die).start()

    def on_step_end(self, args, state, control, **_):
        # The promise is for a step that outlasts a copy, which a tiny model's would not by itself.
        if pending := registry.unsettled(OPTIONAL):
            pending.ends_within(100)
        self.note("state", state.global_step, digest(trainer_state(self.trainer)))
        if self.victim is None and len(self.began) == 2:
            control.should_save = control.should_training_stop = True

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.note("loss", state.global_step, logs["loss"])

    def die(self):
        pending = registry.unsettled(OPTIONAL)
        self.note("killed", "during a fast save" if pending and not pending.ends_within(0) else "between fast saves")
        os.kill(os.getpid(), signal.SIGKILL)


def events_in(journal):
    """By kind. Once a rank is dead, the others fail as they should."""
    events = defaultdict(list)
    for event, *values in map(json.loads, journal.read_text().splitlines()):
        if not (event == "failed" and events["killed"]):
            events[event].append(tuple(values))
    return events


def last_durable_step(output):
    return max((int(path.parent.name.split("-")[1]) for path in output.glob(f"checkpoint-*/{MANIFEST}")), default=0)


def soak(kills, seed=0, backend="zero2", shrink=False):
    """Returns counts of what happened, and the largest difference from the unbroken run's loss."""
    chance, counts, new_nodes = random.Random(seed), Counter(), (f"node-{n}" for n in itertools.count())
    nodes, states, lives, all_lost, begun = [], {}, [], False, 0
    with tempfile.TemporaryDirectory() as temporary:
        work, output = Path(temporary), Path(temporary, "output")
        for number in range(kills + 1):
            world = chance.choice([2, 3]) if shrink and number else 3
            nodes += itertools.islice(new_nodes, world - len(nodes))
            chance.shuffle(nodes)
            victim = chance.randrange(world) if number < kills else None
            life = Life(work / f"journal-{number}", victim, chance.uniform(0, 2.5))
            options = {"local_dir": "fast", "peer_copies": 1, "auto_resume": True, "async_save": chance.random() < 0.5}
            durable = last_durable_step(output)
            # The others live on for a moment, as they do until a launcher notices.
            on_nodes(work, nodes, life.run, backend, output, 1 + number, options, may_die=victim is not None and 0.2)

            events = events_in(life.journal)
            assert not events["failed"], events["failed"][0][0]
            ((step, state),) = set(events["resumed"])
            if number:
                assert state == states[step], f"restart {number} has another state than step {step} had"
                assert step == durable if all_lost else 0 <= begun - step <= 2, (number, step, begun, durable)
                counts["resumed from the durable save" if all_lost else f"lost {begun - step} steps"] += 1
            states |= dict(events["state"])
            begun = max(events["begun"])[0]
            lives.append(events)
            if victim is not None:
                all_lost = number % ALL_LOST_EVERY == ALL_LOST_EVERY - 1 and last_durable_step(output) > 0
                counts[f"killed {events['killed'][0][0]}"] += 1
                counts["lost all nodes" if all_lost else f"lost the node of rank {victim}"] += 1
                for node in list(nodes) if all_lost else [nodes[victim]]:
                    shutil.rmtree(work / node)
                    nodes.remove(node)
        assert not list(work.glob("node-*/fast/*")), "the fast folder is not freed"
        stock = {"unified_checkpoint": False, "save_steps": SETTINGS["max_steps"], **SETTINGS}
        unbroken = run_trainer(3, work / "unbroken", backend, stop=max(states), **stock)
    return counts, max(compare(events, unbroken, tolerance=1e-3 if shrink else 0) for events in lives)


def compare(events, unbroken, tolerance):
    samples, differences = defaultdict(Counter), [0.0]
    for step, numbers in events["samples"]:
        samples[step].update(numbers)
    for step, loss in events["loss"]:
        assert samples[step] == unbroken.samples[step], f"step {step} saw other samples"
        differences.append(abs(loss - unbroken.losses[step]))
        assert differences[-1] <= tolerance, f"step {step} has a loss of {loss}, not {unbroken.losses[step]}"
    return max(differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help=f"every {ALL_LOST_EVERY}th takes all nodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="zero2", choices=["ddp", "fsdp2", "zero1", "zero2", "zero3"])
    parser.add_argument("--shrink", action="store_true", help="restart on two nodes or on three, at random")
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # torch has one for each launch of DeepSpeed
    counts, difference = soak(args.kills, args.seed, args.backend, args.shrink)
    for what, count in sorted(counts.items()):
        print(f"{count:5} {what}")
    print(f"All {args.kills} restarts are exact. The losses are within {difference:g} of the unbroken run's.")


if __name__ == "__main__":
    main()
