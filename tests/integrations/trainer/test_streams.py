"""A stream that can tell its state goes on where it stood, and is not read again from its start."""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import TrainerCallback, default_data_collator

from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.trainers import assert_same_run, fit, merged, sample
from unified_ckpt.integrations.trainer.stream_workers import MarkingCollator

REPLAYED = "read again from the start of the epoch"
SEPARATELY = {"accelerator_config": {"dispatch_batches": False}}


def note(log, text):
    """Workers are other processes, so what they do is counted in a file."""
    with open(log, "a") as file:
        file.write(f"{text}\n")


def write_shards(folder, kind, lengths):
    folder.mkdir()
    start = 0
    for number, length in enumerate(lengths):
        numbers, start = list(range(start, start + length)), start + length
        if kind == "parquet":
            pq.write_table(
                pa.table({"n": numbers}), folder / f"{number:02}.parquet", row_group_size=max(length // 4, 7)
            )
        else:
            (folder / f"{number:02}.json").write_text("".join(json.dumps({"n": n}) + "\n" for n in numbers))


def hub_stream(folder, kind, log, change=lambda stream: stream):
    files = sorted(map(str, Path(folder).iterdir()))
    stream = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir=f"{folder}-cache")

    def tokenise(row):
        note(log, row["n"])
        return sample(row["n"])

    return change(stream).map(tokenise, remove_columns=["n"])


class Counting(torch.utils.data.IterableDataset):
    """A user's own stream, as torchdata's manual asks for: a loaded state holds for the next pass alone."""

    def __init__(self, length, log, state=lambda at: {"at": at}):
        self.length, self.log, self.state = length, log, state
        self.at = self.start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < self.length:
            note(self.log, self.at)
            self.at += 1
            yield sample(self.at - 1)

    def state_dict(self):
        return self.state(self.at)

    def load_state_dict(self, state):
        self.start = state["at"]


def masking(rows):
    """Draws from all three global generators, as augmentations and masked-language collators do."""
    batch = default_data_collator(rows)
    for place in (random.randrange(2, 6), np.random.randint(2, 6), int(torch.randint(2, 6, ()))):
        batch["input_ids"][:, place] = place
    return batch


class SavesAt(TrainerCallback):
    def __init__(self, *steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step in self.steps


class Runs:
    """An unbroken run, and resumes of it that each count the rows that they tokenise."""

    def __init__(self, folder, world, data, **settings):
        self.folder, self.data, self.settings = folder, data, {"max_steps": 12, "save_steps": 4} | settings
        self.unbroken = self._run(world, "run", self.settings)

    def resume(self, step, world, of="run", name="resumed", **changes):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        shutil.copytree(self.folder / of / f"checkpoint-{step}", self.folder / name / f"checkpoint-{step}")
        return self._run(world, name, self.settings | {"resume": True} | changes)

    def again(self, step, **options):
        """Resume, and check that it is the unbroken run. Returns the rows before `step` that were tokenised again."""
        self.last = self.resume(step, **options)
        assert_same_run(self.last, self.unbroken, after=step)
        return self.tokenised.keys() & (self.unbroken.seen() - self.unbroken.seen(after=step)).keys()

    def _run(self, world, name, settings):
        log = self.folder / "tokenised"
        log.write_text("")
        data = settings.pop("make_data", self.data)
        record = merged(run_ranks(world, lambda: fit(self.folder / name, data=data(log), **settings)))
        self.tokenised = Counter(map(int, log.read_text().split()))
        return record


@pytest.mark.slow
def test_two_workers_go_on_exactly_on_any_rank_count_and_after_each_resume(tmp_path):
    write_shards(tmp_path / "data", "parquet", [50, 31, 44, 60])
    settings = {"dataloader_num_workers": 2, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    settings["before"] = lambda trainer: trainer.add_callback(SavesAt(7, 8, 10))
    runs = Runs(tmp_path, 2, lambda log: hub_stream(tmp_path / "data", "parquet", log), **settings, save_steps=100)
    assert len(runs.again(7, world=3)) <= 3 * 2 * 2 and "Keeping the global batch" in runs.last.warnings[0]
    assert not runs.last.warnings[1:]
    # Batches of 3 cut across the reads of 2.
    other = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
    assert len(runs.again(8, world=1, of="resumed", name="second", **other)) <= 3 * 2 * 2 and not runs.last.warnings
    assert len(runs.again(10, world=2, of="second", name="third")) <= 3 * 2 * 2 and not runs.last.warnings


@pytest.mark.slow
def test_the_workers_random_numbers_and_the_padding_of_the_last_batch_are_the_unbroken_runs(tmp_path):
    # One worker runs out early, the epoch has an odd number of rows, and the next epoch has another order.
    write_shards(tmp_path / "data", "json", [24, 40, 6, 43])
    settings = {"dataloader_num_workers": 2, "trainer_keywords": {"data_collator": masking}, "save_steps": 8}
    runs = Runs(tmp_path, 2, lambda log: hub_stream(tmp_path / "data", "json", log), **settings)
    resumed = runs.resume(8, 2)
    assert_same_run(resumed, runs.unbroken, after=8, tolerance=0)
    assert not resumed.warnings


def test_a_users_own_stream_goes_on_and_its_next_epoch_is_whole(tmp_path):
    runs = Runs(tmp_path, 1, lambda log: Counting(50, log), backend="plain")
    resumed = runs.resume(8, 1)
    assert_same_run(resumed, runs.unbroken, after=8, tolerance=0)
    # The second epoch has not come to row 30 by the end.
    assert not resumed.warnings and not runs.tokenised.keys() & set(range(30, 39))


def test_a_shuffle_buffer_is_replayed_with_a_message(tmp_path):
    write_shards(tmp_path / "data", "json", [50, 50])

    def shuffled(log):
        return hub_stream(tmp_path / "data", "json", log, lambda stream: stream.shuffle(seed=0, buffer_size=10))

    runs = Runs(tmp_path, 1, shuffled, backend="plain")
    assert len(runs.again(8, world=1)) == 48
    assert len(runs.last.warnings) == 1 and REPLAYED in runs.last.warnings[0]
    assert "shuffle buffer" in runs.last.warnings[0]


def test_a_state_that_is_wrong_is_found_out_and_the_next_save_is_no_worse(tmp_path):
    runs = Runs(tmp_path, 1, lambda log: Counting(200, log, lambda at: {"at": at - at % 10}), backend="plain")
    assert len(runs.again(8, world=1)) == 48
    assert len(runs.last.warnings) == 1 and "does not lead to the batches that followed" in runs.last.warnings[0]


def refusing(at):
    raise NotImplementedError("not for this format")


@pytest.mark.slow
@pytest.mark.parametrize(
    "state, reason",
    [
        (refusing, "cannot be taken (NotImplementedError: not for this format)"),
        (lambda at: {"at": at, "buffer": bytes(2 << 20)}, "larger than 1 MiB"),
        (lambda at: {"at": at, "reader": os.getcwd}, "not plain data"),
        (lambda at: {"row": at}, "does not load (KeyError)"),
    ],
)
def test_a_state_that_cannot_be_kept_ends_no_run(tmp_path, state, reason):
    runs = Runs(tmp_path, 1, lambda log: Counting(200, log, state), backend="plain")
    if "KeyError" in reason:
        runs.data = lambda log: Counting(200, log)
    assert len(runs.again(8, world=1)) == 48
    assert len(runs.last.warnings) == 1 and REPLAYED in runs.last.warnings[0] and reason in runs.last.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("lengths, backend", [([35, 35, 35, 35], "zero2"), ([133], "ddp")])
def test_each_rank_keeps_its_own_position_where_each_reads_for_itself(tmp_path, lengths, backend):
    # With one shard, each rank reads all rows and keeps its share, and Accelerate pads the end.
    write_shards(tmp_path / "data", "parquet", lengths)
    settings = {"backend": backend, "dataloader_num_workers": 1, "max_steps": 11 if lengths[1:] else 12, **SEPARATELY}
    runs = Runs(tmp_path, 2, lambda log: hub_stream(tmp_path / "data", "parquet", log), **settings)
    assert len(runs.again(8, world=2)) <= 3 * 6 + 6 and not runs.last.warnings
    elsewhere = runs.resume(8, 1, stop=9)
    assert any(REPLAYED in warning and "other workers or ranks" in warning for warning in elsewhere.warnings)


@pytest.mark.slow
def test_batches_that_rank_0_splits_go_on_at_another_size(tmp_path):
    settings = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 6}
    runs = Runs(tmp_path, 2, lambda log: Counting(139, log), **settings)
    assert len(runs.again(8, world=2)) <= 3 * 6 + 6 and not runs.last.warnings
    other = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "stop": 11}
    resumed = runs.resume(8, 1, **other)
    assert resumed.samples == {step: runs.unbroken.samples[step] for step in (9, 10, 11)} and not resumed.warnings


@pytest.mark.slow
def test_a_save_on_the_streams_last_batch_and_persistent_workers(tmp_path):
    write_shards(tmp_path / "data", "parquet", [12, 12, 12, 12])
    settings = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "max_steps": 20}
    runs = Runs(tmp_path, 1, lambda log: hub_stream(tmp_path / "data", "parquet", log), **settings)
    for step in (8, 12):
        assert_same_run(resumed := runs.resume(step, 1), runs.unbroken, after=step, tolerance=0)
        assert not resumed.warnings


@pytest.mark.slow
def test_changed_data_and_changed_workers_are_warned_of(tmp_path):
    write_shards(tmp_path / "data", "json", [50, 50])
    write_shards(tmp_path / "other", "json", [20, 80])
    runs = Runs(tmp_path, 1, lambda log: hub_stream(tmp_path / "data", "json", log), dataloader_num_workers=2)
    changed = runs.resume(8, 1, make_data=lambda log: hub_stream(tmp_path / "other", "json", log))
    assert "does not give the batches that it gave" in changed.warnings[-1]
    assert "may repeat and skip samples" in runs.resume(8, 1, dataloader_num_workers=0).warnings[-1]


@pytest.mark.slow
def test_a_run_that_stock_trainer_saved_is_replayed_once(tmp_path):
    runs = Runs(tmp_path, 2, lambda log: Counting(200, log), unified_checkpoint=False)
    assert len(runs.again(4, world=2, unified_checkpoint=True)) == 48
    assert any("the checkpoint has no position" in warning for warning in runs.last.warnings)
    assert len(runs.again(8, world=2, of="resumed", name="second", unified_checkpoint=True)) <= 3 * 3 + 3
    assert not runs.last.warnings


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_at_row_100000_each_worker_reads_one_shard_and_a_few_batches_again(tmp_path, kind):
    write_shards(tmp_path / "data", kind, [20_000] * 6)
    log = tmp_path / "tokenised"

    def tokenise(rows):
        note(log, " ".join(map(str, rows["n"])))
        digits = [[n // 2500, n // 50 % 50, n % 50] for n in rows["n"]]
        return {"input_ids": digits, "labels": digits}

    def train(**settings):
        files = sorted(map(str, (tmp_path / "data").iterdir()))
        # A shard of a real size is read in many pieces.
        options = {"cache_dir": tmp_path / "cache"} | ({"chunksize": 1 << 15} if kind == "json" else {})
        stream = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, **options)
        stream = stream.map(tokenise, batched=True, batch_size=500, remove_columns=["n"])
        batch = {"per_device_train_batch_size": 500, "gradient_accumulation_steps": 1, "max_steps": 203}
        return fit(
            tmp_path / "run", "plain", data=stream, dataloader_num_workers=2, save_steps=200, **batch, **settings
        )

    assert models.VOCABULARY >= 50
    (unbroken,) = run_ranks(1, train)
    # The workers stand in the last two shards. `load_dataset` itself opens the first, to learn the columns.
    for path in sorted((tmp_path / "data").iterdir())[1:4]:
        path.write_bytes(b"not to be read")
    log.write_text("")
    (resumed,) = run_ranks(1, train, resume=str(tmp_path / "run" / "checkpoint-200"))
    assert_same_run(resumed, unbroken, after=200, tolerance=0)
    seen_before = [n for n in map(int, log.read_text().split()) if n < 90_000 or 100_000 <= n < 110_000]
    assert min(seen_before) >= 88_000 and len(seen_before) <= 8 * 500 and not resumed.warnings


class Wrapping(torch.utils.data.IterableDataset):
    """As a stream that packs rows does, it hands its state on. `datasets` then goes there on every pass."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        yield from self.stream

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("world, backend", [(1, "plain"), (2, "ddp")])
def test_a_stream_that_remembers_a_loaded_state_has_whole_epochs_after_the_resumed_one(tmp_path, world, backend):
    write_shards(tmp_path / "data", "parquet", [24, 24])
    settings = {"backend": backend, "per_device_train_batch_size": 4 // world}
    runs = Runs(tmp_path, world, lambda log: Wrapping(hub_stream(tmp_path / "data", "parquet", log)), **settings)
    assert_same_run(resumed := runs.resume(4, world), runs.unbroken, after=4, tolerance=0)
    assert not resumed.warnings


@pytest.mark.slow
def test_a_wrong_state_is_replayed_from_the_first_row_on_two_ranks(tmp_path):
    runs = Runs(tmp_path, 2, lambda log: Counting(200, log, lambda at: {"at": at - at % 2 * 2}), max_steps=6)
    assert len(runs.again(4, world=2)) == 48 and REPLAYED in runs.last.warnings[0]


def test_a_batch_that_is_a_view_of_one_element_has_a_digest():
    collator = MarkingCollator(lambda rows: torch.tensor(rows)[:, 0], Counting(1, None))
    assert collator([[1.0, 2.0]])[1].digest == collator([[1.0, 3.0]])[1].digest != collator([[2.0, 2.0]])[1].digest


class CountingEpochs(torch.utils.data.IterableDataset):
    """Each epoch has other rows. A loaded state holds until a pass has come to its end."""

    def __init__(self):
        self.epoch = self.start = self.at = 0

    def __iter__(self):
        for row in range(self.start, 48):
            self.at = row + 1
            yield sample(48 * self.epoch + row)
        self.epoch, self.start, self.at = self.epoch + 1, 0, 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.epoch, self.start, self.at = state["epoch"], state["at"], state["at"]


@pytest.mark.slow
def test_a_stream_that_counts_its_own_epochs_goes_on_counting(tmp_path):
    runs = Runs(tmp_path, 1, lambda log: CountingEpochs(), backend="plain")
    assert_same_run(resumed := runs.resume(4, 1), runs.unbroken, after=4, tolerance=0)
    assert not resumed.warnings
