"""Random histories of two jobs in one folder, with kills, stale listings and wrong clocks, held against a model.

The model knows the true descent of every save, and reads the folder without the package.
A longer search: python -m tests.manager.test_model 500
"""

import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.manager.puppets import Machine, Puppet
from tests.support.faults import MANIFEST, MARKER
from unified_ckpt import CheckpointError, CheckpointNotFoundError

DAY = 86400


class Disk:
    def __init__(self, run):
        self.run = run

    def files(self):
        return {str(path.relative_to(self.run)) for path in Path(self.run).rglob("*") if path.is_file()}

    def read(self, name):
        return Path(self.run, name).read_bytes()


class Bucket:
    def __init__(self, server, run):
        self.server, self.run = server, run

    def files(self):
        return set(self.server.objects(self.run))

    def read(self, name):
        return self.server.read(f"{self.run}/{name}")


@dataclass(eq=False)
class Saved:
    number: int
    name: str
    step: int
    pinned: bool
    # Its true ancestors, oldest first, and the saves that its run had been able to see.
    line: list
    seen: set
    id: str = ""
    replaced: list = field(default_factory=list)
    # Whether its job ran alone, with a true view of the folder.
    undisturbed: bool = False


@dataclass(eq=False)
class Job:
    puppet: Puppet
    machine: Machine
    line: list = field(default_factory=list)
    seen: set = field(default_factory=set)
    # Whether it has yet to take stock of the folder, and whether it searched and found nothing.
    looking: bool = True
    blind: bool = False
    undisturbed: bool = True
    # The save that it is making, and those that were committed when that began.
    saving: Saved | None = None
    found: set = field(default_factory=set)


class History:
    def __init__(self, place, seed):
        self.place, self.chance = place, random.Random(seed)
        self.keep, self.with_latest = self.chance.choice([1, 2, 3]), self.chance.random() < 0.5
        self.one_tag = self.chance.random() < 0.2
        self.jobs, self.begun, self.committed, self.on_disk = [], [], [], {}
        self.counts = Counter()

    def play(self, moves):
        try:
            for _ in range(moves):
                self.move()
            while self.jobs:
                self.end(self.jobs[0])
            self.last_launch()
        finally:
            for job in self.jobs:
                job.puppet.kill()
        return self.counts

    def move(self):
        draw = self.chance.random()
        if not self.jobs or (len(self.jobs) == 1 and draw < 0.05):
            return self.launch(self.some_machine(), self.chance.choice(["search"] * 6 + ["go back", "afresh"]))
        job = self.chance.choice(self.jobs)
        if draw > 0.95:
            self.counts["killed in a save" if job.saving else "ended"] += 1
            return self.end(job)
        if not job.saving:
            self.begin_save(job)
        self.advance(job, self.chance.choice([1, 2, 5, 20, 60]))

    def some_machine(self):
        pick = self.chance.choice
        machine = Machine(pick([0, 0, DAY, -DAY]), pick(["one", "one", f"other-{self.chance.random()}"]))
        if self.chance.random() < 0.4:
            files = sorted(self.place.files())
            paths = sorted({"/".join(file.split("/")[:depth]) for file in files for depth in (1, 2, 3)})
            machine.unlisted = {path for path in paths if self.chance.random() < 0.3 and path.count("/") < 2}
            if isinstance(self.place, Disk) and self.chance.random() < 0.5:
                machine.unopened = {file for file in files if file.split("/")[-1] in (MANIFEST, MARKER, "latest")}
            machine.stale_for = pick([30, 100, 10_000])
        return machine

    def launch(self, machine, how):
        puppet = Puppet(self.place.run, machine, self.chance.random())
        job = Job(puppet, machine, undisturbed=not (machine.stale_for or self.jobs))
        for other in self.jobs:
            other.undisturbed = False
        self.jobs.append(job)
        if how == "afresh" or (how == "go back" and not self.on_disk):
            return job
        tag = self.chance.choice(sorted(self.on_disk)) if how == "go back" else None
        result = job.puppet.do("resume", tag)
        self.note_what_is_seen(job)
        job.looking = tag is not None
        if isinstance(result, CheckpointNotFoundError) and tag is None:
            assert machine.unopened or MARKER not in self.place.files(), "it started afresh beside a marker"
            assert machine.stale_for or not self.on_disk
            job.blind = True
            self.counts["started blind"] += bool(self.on_disk)
        elif isinstance(result, CheckpointError):
            assert machine.stale_for, result
            self.end(job)
        else:
            saved = self.begun[result]
            assert saved in self.on_disk.values()
            if tag is None and not machine.stale_for:
                self.check_choice(saved)
            job.line, job.seen = [*saved.line, saved], job.seen | saved.seen
        return job

    def check_choice(self, saved):
        whole, last = set(self.on_disk.values()), self.committed[-1]
        if self.with_latest and "latest" in self.place.files():
            named = self.on_disk.get(self.place.read("latest").decode())
            assert named in (saved, None)
            return
        assert not [other for other in whole if saved in other.line], "a descendant was passed over"
        # The run's last save wins over the branches that it has left, whatever their steps and clocks.
        if last.undisturbed and last.line and all([*s.line, s][0] is last.line[0] for s in whole):
            assert saved is last
            self.counts["took a lower step"] += any(other.step > saved.step for other in whole)

    def begin_save(self, job):
        step = job.line[-1].step + 1 if job.line else 1
        pinned = self.chance.random() < 0.05
        name = f"best-{len(self.begun)}" if pinned else "last" if self.one_tag else f"step-{step}"
        job.saving = Saved(len(self.begun), name, step, pinned, list(job.line), job.seen)
        self.begun.append(job.saving)
        job.found = set(self.on_disk.values())
        job.puppet.begin("save", name, job.saving.number, step, self.keep, pinned, self.with_latest)

    def advance(self, job, operations):
        if job.looking:
            self.note_what_is_seen(job)
        if job.puppet.busy:
            job.puppet.advance(operations)
        self.check_folder(job)
        if job.puppet.busy:
            return
        saved, job.saving, job.looking = job.saving, None, False
        if job.puppet.result is None:
            assert saved in self.committed
            job.line.append(saved)
        else:
            assert not job.undisturbed, job.puppet.result
            self.counts["save refused"] += 1
            self.end(job)

    def note_what_is_seen(self, job):
        # A cache that runs out soon may do so during the search.
        hidden = job.machine.unopened if job.machine.stale_for > 100 else set()
        job.seen |= {saved for name, saved in self.on_disk.items() if f"{name}/{MANIFEST}" not in hidden}

    def check_folder(self, job):
        """Only `job` has moved since the last check, and it has changed at most one manifest."""
        files = self.place.files()
        ids = {f.partition("/")[0]: json.loads(self.place.read(f))["id"] for f in files if f.endswith(MANIFEST)}
        for name, saved in list(self.on_disk.items()):
            if name not in ids and self.is_crossed(job, saved):
                return self.put_back(job, saved)
            if name not in ids:
                self.check_expiry(job, self.on_disk.pop(name))
            elif ids[name] != saved.id:
                self.check_replacement(job, saved)
                job.saving.replaced = [saved, *saved.replaced]
                self.counts["replaced"] += 1
        for name, save_id in ids.items():
            # A job that could have seen a save may still have missed it, and then puts its manifest back.
            if name not in self.on_disk and (returned := [saved for saved in self.committed if saved.id == save_id]):
                self.on_disk[name] = returned[0]
            if name not in self.on_disk or self.on_disk[name].id != save_id:
                assert name == job.saving.name
                job.saving.id, job.saving.seen = save_id, job.seen | set(job.line)
                job.saving.undisturbed = job.undisturbed
                self.on_disk[name] = job.saving
                self.committed.append(job.saving)
            assert f"{name}/unified-{save_id}/rank-00000.safetensors" in files, "a committed save has lost its data"
        assert self.on_disk or not self.committed, "no checkpoint is left"

    def is_crossed(self, job, saved):
        """Whether another job has committed it over a save that this one was expiring."""
        mine = job.seen | set(job.line)
        return saved not in mine and saved not in job.found and not mine.isdisjoint(saved.replaced)

    def put_back(self, job, saved):
        self.counts["crossed"] += 1
        while f"{saved.name}/{MANIFEST}" not in self.place.files():
            assert job.puppet.busy, "a manifest that was removed by mistake was not put back"
            job.puppet.advance(1)

    def check_replacement(self, job, saved):
        if not job.blind or saved in job.seen or set(job.line) & {saved, *saved.line} or saved not in job.found:
            return
        # Nothing can be done for a save of which the mount shows neither the manifest nor the data.
        data = f"{saved.name}/unified-{saved.id}"
        assert job.machine.unopened and data in job.machine.unlisted, "a run replaced a save that it had not seen"

    def check_expiry(self, job, saved):
        line = [other for other in [*job.line, job.saving] if not other.pinned]
        assert job.saving in self.committed, "a save expired before the next was committed"
        assert not saved.pinned and saved not in line[-self.keep :], "retention should have kept it"
        assert saved in job.seen or saved in line, "a run expired a save that it could not see"
        self.counts["expired"] += 1

    def end(self, job):
        job.puppet.kill()
        self.jobs.remove(job)

    def last_launch(self):
        """What killed saves have left does not stay, unless they had begun to commit."""
        job = self.launch(Machine(), "search")
        self.begin_save(job)
        while job.saving:
            self.advance(job, 1000)
        left = {file for file in self.place.files() if "/writing-" in file or file.endswith("/dead")}
        if isinstance(self.place, Bucket):
            # An expiry that was killed before it removed the manifest leaves a whole save, which this run may keep.
            left -= {f"{name}/unified-{saved.id}/dead" for name, saved in self.on_disk.items()}
        assert not left


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_on_a_disk(tmp_path, seed):
    counts = History(Disk(tmp_path), seed).play(250)
    assert counts["killed in a save"] and counts["expired"] + counts["replaced"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_in_a_bucket(s3_url, s3_server, seed):
    counts = History(Bucket(s3_server, s3_url), seed).play(150)
    assert counts["killed in a save"] and counts["expired"] + counts["replaced"]


if __name__ == "__main__":
    total = Counter()
    for seed in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as folder:
            print(f"seed {seed}", end="\r", flush=True)
            total += History(Disk(folder), seed).play(400)
    print(dict(total))
