"""The elastic example under real torchrun agents on loopback. A node is an agent with a working directory.

It starts eleven interpreters with DeepSpeed, so it runs only by name: python -m pytest tests/elastic_restarts.py
"""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.faults import MANIFEST
from tests.support.launchers import BIN, ROOT, environment, launcher, run
from tests.support.manual import blocks
from tests.support.ports import free_port

JOB = [ROOT / "tests/scripts/elastic_job.py", "--local_dir=fast", "--max_steps=9"]
# They only make the agents notice sooner.
HASTE = "last_call_timeout=2,keep_alive_interval=2,keep_alive_max_attempt=5"


def manual_command(piece):
    (block,) = [block for block in blocks() if block.page == "fast-recovery" and piece in block.text]
    return block.text


class Cluster(ExitStack):
    """The manual's store and its torchrun command. The tests' sitecustomize binds the stores to loopback."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.journal, self.agents = folder, folder / "journal", {}
        self.journal.touch()
        self.port = free_port()

    def start_store(self):
        command = manual_command("TCPStore").replace("29400", str(self.port)).replace("localhost", "127.0.0.1")
        self._start(command.replace("python", sys.executable), "store")

    def start_node(self, name):
        swaps = {
            "torchrun": BIN / "torchrun",
            "login1:29400": f"127.0.0.1:{self.port}",
            "--nproc-per-node 8": "--nproc-per-node 1 --local-addr 127.0.0.1",
            "--max-restarts 100": "--max-restarts 3",
            "is_host=false": f"is_host=false,{HASTE}",
            "examples/elastic.py": " ".join(map(str, [*JOB, f"--output_dir={self.folder}/out"])),
        }
        command = manual_command("torchrun")
        for old, new in swaps.items():
            assert old in command
            command = command.replace(old, str(new))
        self.agents[name] = self._start(command, name)

    def lose(self, name):
        kill(self.agents.pop(name))
        shutil.rmtree(self.folder / name)

    def hold(self, step):
        (path := self.folder / f"journal-hold-{step}").touch()
        return path

    def wait_for(self, step, ranks):
        """Until that many ranks are in the step, and the one before it is saved. Returns their nodes by rank."""
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline and all(agent.poll() is None for agent in self.agents.values()):
            nodes = {e["rank"]: e["node"] for e in read(self.journal) if (e["step"], e["ranks"]) == (step, ranks)}
            saved = list(self.folder.glob(f"*/fast/*/checkpoint-{step - 1}/{MANIFEST}"))
            if len(nodes) == ranks and saved:
                return nodes
            time.sleep(0.1)
        raise AssertionError(self.logs())

    def logs(self):
        return "\n".join(f"{path.name}: {path.read_text()[-3000:]}" for path in self.folder.glob("*.log"))

    def _start(self, command, name):
        (self.folder / name).mkdir()
        log = self.enter_context((self.folder / f"{name}.log").open("w"))
        options = {"cwd": self.folder / name, "env": environment(JOURNAL=str(self.journal)), "stderr": log}
        process = subprocess.Popen(["bash", "-c", command], stdout=log, **options)
        self.callback(kill, process)
        return process


def kill(process):
    """As a machine dies: with no warning, and all its processes at once."""
    if process.poll() is None:
        for member in (psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
    process.wait()


def read(journal):
    return [json.loads(line) for line in journal.read_text().splitlines(keepends=True) if line.endswith("\n")]


def trained(journal):
    """By step: the number of ranks, the samples and the loss. No step may have been finished twice."""
    samples, steps = defaultdict(Counter), {}
    for entry in read(journal):
        if entry["event"] == "samples":
            samples[entry["step"], entry["ranks"]].update(map(tuple, entry["value"]))
        else:
            assert entry["step"] not in steps
            steps[entry["step"]] = entry["ranks"], samples[entry["step"], entry["ranks"]], entry["value"]
    return steps


def test_a_job_loses_the_first_node_goes_on_with_two_and_takes_an_empty_one(tmp_path):
    with Cluster(tmp_path) as cluster:
        first_hold, second_hold = cluster.hold(4), cluster.hold(7)
        cluster.start_store()
        for name in "abc":
            cluster.start_node(name)
        cluster.lose(cluster.wait_for(step=4, ranks=3)[0])
        first_hold.unlink()
        cluster.wait_for(step=7, ranks=2)
        cluster.start_node("d")
        assert "d" in cluster.wait_for(step=7, ranks=3).values()
        second_hold.unlink()
        assert [agent.wait(600) for agent in cluster.agents.values()] == [0] * 3, cluster.logs()
    assert not list(tmp_path.glob("*/fast/*"))

    unbroken = tmp_path / "unbroken"
    run(*launcher("torchrun", 3), *JOB, "--output_dir=unbroken-out", cwd=tmp_path, JOURNAL=str(unbroken))
    steps, expected = trained(cluster.journal), trained(unbroken)
    assert [ranks for ranks, _, _ in steps.values()] == [3] * 3 + [2] * 3 + [3] * 3
    for step, (_, samples, loss) in expected.items():
        assert steps[step][1] == samples and steps[step][2] == pytest.approx(loss, abs=1e-5), step
