"""What saving to memory at every step costs, and what a restart then takes and loses.

    python -m benchmarks.recovery --folder DIR
    pip install --no-deps dlrover==0.6.1 grpcio && python -m benchmarks.recovery --folder DIR --dlrover

Two ranks run on this host's CPUs. Each is a node, with a folder of its own in memory, linked by gloo over loopback.
Stock DeepSpeed saves to DIR. The memory folder needs 100 bytes for each parameter.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.live import meet

RANKS = 2
# The first saves of a job fill new memory, and are reported apart.
WARM_UP_STEPS = 2


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="on the disk that stock DeepSpeed saves to")
    parser.add_argument("--memory", type=Path, default=Path("/dev/shm"), help="a folder on tmpfs")
    parser.add_argument("--millions", type=float, default=110, help="of parameters")
    parser.add_argument("--rounds", type=int, default=5, help="of saves and loads in one job")
    parser.add_argument("--kills", type=int, default=3, help="of each contender's job")
    parser.add_argument("--dlrover", action="store_true", help="also measure DLRover's flash checkpoint")
    parser.add_argument("--json", type=Path, help="keep every round's figures")
    return parser.parse_args()


class Launcher:
    """Starts jobs of `benchmarks.recovery_job`, and reads what they post in the store."""

    def __init__(self, settings):
        self.store, self._variables = meet()
        self._settings, self._launches, self._children = settings, 0, []

    @contextmanager
    def job(self, phase, **settings):
        """The ranks get SIGKILL when the block ends."""
        self._launches += 1
        self.name = f"job{self._launches}"
        settings |= self._settings | {"name": self.name, "launched": time.time()}
        command = [sys.executable, "-m", "benchmarks.recovery_job", phase, json.dumps(settings)]
        self._children = []
        try:
            for rank in map(str, range(RANKS)):
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
                variables = os.environ | self._variables | place | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
                self._children.append(subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL))
            yield
        finally:
            for child in self._children:
                child.kill()
            for child in self._children:
                child.wait()

    def posted(self, key):
        """Waits for it."""
        while not self.store.check([f"{self.name}/{key}"]):
            if any(child.poll() is not None for child in self._children):
                raise SystemExit("A rank has failed.")
            time.sleep(0.1)
        return json.loads(self.store.get(f"{self.name}/{key}"))


def kills(launcher, contender, count, after_kill):
    """A job saves at every step, and is killed at a random moment, again and again."""
    figures, done, dice = defaultdict(list), 0, random.Random(0)
    for life in range(count + 1):
        with launcher.job("living", contender=contender, resumes=life > 0):
            if life:
                first = launcher.posted("first step")
                figures[f"restart: {contender}"].append(first["since launch"])
                figures[f"restart's load: {contender}"].append(first["load"])
                figures[f"steps lost: {contender}"].append(done - first["resumed"])
            if life == count:
                return figures
            time.sleep(dice.random() * launcher.posted("warm"))
        done = launcher.posted("done")
        after_kill(life)


def measure(args, disk, memory, agent):
    contenders = ["stock", *["DLRover"] * args.dlrover, "ours", "ours with a peer copy"]
    launcher = Launcher({"disk": str(disk), "memory": str(memory), "millions": args.millions})
    figures = {}

    def after_kill(life):
        if agent:
            agent.after_kill()
        if contender == "ours with a peer copy":
            shutil.rmtree(memory / f"node{life % RANKS}")

    def keep(more):
        figures.update(more)
        if args.json:
            args.json.write_text(json.dumps(figures))

    with launcher.job("taking_turns", contenders=contenders, rounds=args.rounds):
        keep(launcher.posted("figures"))
    for contender in contenders if args.kills else ():
        for folder in (*memory.iterdir(), *disk.iterdir()):
            shutil.rmtree(folder)
        keep(kills(launcher, contender, args.kills, after_kill))
    return contenders, figures


def report(contenders, figures):
    def cell(name):
        if name not in figures:
            return ""
        return ", ".join(map(str, figures[name])) if name.startswith("steps lost") else f"{median(figures[name]):.3f}"

    def ratio(name, base):
        return f"{name} is {median(figures[name]) / median(figures[base]):.2f} times {base}"

    rows = {
        "blocked": "Training is blocked by a save",
        "whole": "Until the save is whole",
        "first saves": "The same, for a job's first two saves",
        "step": "A step, when every step is saved",
        "load": "A load into the running job",
        "load after a loss": "The same, with one node empty",
        "restart": "From the restart to the end of the first step",
        "restart's load": "The load within that",
        "steps lost": "Finished steps lost in each kill",
    }
    lines = [f"| Median seconds | {' | '.join(contenders)} |", "|---" * (len(contenders) + 1) + "|"]
    lines += [f"| {text} | {' | '.join(cell(f'{row}: {who}') for who in contenders)} |" for row, text in rows.items()]
    bare = ["step: no saves", "bare copy", "bare verified read", "bare verified read and transfer"]
    lines += ["", *(f"{name}: {cell(name)} s ({min(figures[name]):.3f} to {max(figures[name]):.3f})" for name in bare)]
    lines += ["", ratio("whole: ours", "bare copy"), ratio("load: ours", "bare copy")]
    lines += [ratio("load after a loss: ours with a peer copy", "bare verified read and transfer")]
    lines += [ratio("blocked: ours", "blocked: DLRover")] if "DLRover" in contenders else []
    lines += [f"The checkpoint has {figures['bytes'] / 1e9:.2f} GB. The load average was {os.getloadavg()[1]:.1f}."]
    return "\n".join(lines)


def main():
    args = arguments()
    args.folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        disk, memory = (
            Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-", dir=parent.resolve())))
            for parent in (args.folder, args.memory)
        )
        agent = None
        if args.dlrover:
            from benchmarks.recovery_dlrover import Agent

            agent = Agent(memory.name)
            cleanup.callback(agent.close)
        contenders, figures = measure(args, disk, memory, agent)
    print(report(contenders, figures))


if __name__ == "__main__":
    main()
