"""With only the rank count or the backend changed, a resumed Trainer run is the same run."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainerCallback

from tests.support import models
from tests.support.oracle import assert_same_state
from tests.support.ranks import run_ranks
from tests.support.releases import before
from tests.support.trainers import Samples, Stream, assert_same_run, fit, resumed_copy, run_trainer


@pytest.mark.parametrize(
    "make_model, saved, others",
    [
        (models.llama, (2, "zero2"), [(3, "zero2"), (1, "zero3"), (2, "ddp")]),
        (models.llama, (2, "zero3"), [(3, "fsdp2")]),
        (models.llama, (2, "fsdp2"), [(1, "zero2"), (3, "fsdp2")]),
        pytest.param(models.gpt2, (1, "plain"), [(3, "ddp"), (2, "zero1")], marks=pytest.mark.slow),
        (models.mixtral, (2, "ddp"), [(1, "ddp"), (3, "zero2")]),
        pytest.param(models.mixtral, (2, "zero2"), [(1, "plain")], marks=pytest.mark.slow),
        pytest.param(models.mixtral, (2, "zero3"), [(3, "fsdp2")], marks=pytest.mark.slow),
        pytest.param(models.mixtral, (2, "fsdp2"), [(1, "zero2")], marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_config_untouched_gives_the_same_run(tmp_path, make_model, saved, others):
    unbroken = run_trainer(saved[0], tmp_path / "run", saved[1], make_model=make_model, data=Samples(24), max_steps=7)
    for layout in [saved, *others] if make_model is models.llama else others:
        resumed = resumed_copy(tmp_path, 3, *layout, make_model=make_model, data=Samples(24), max_steps=7)
        assert_same_state(resumed.states["start"], unbroken.states[3])
        # There, FSDP2's gradients over gloo depend on the rank count, with or without a checkpoint.
        drifts = "fsdp2" in (layout[1], saved[1]) and before(torch="2.7")
        assert_same_run(resumed, unbroken, after=3, tolerance=0 if layout == saved else 1e-2 if drifts else 1e-4)
        assert len([line for line in resumed.warnings if "Keeping the global batch" in line]) == (layout[0] != saved[0])


def test_one_rank_to_three_lowers_the_per_device_batch_and_never_raises_it(tmp_path):
    settings = {"per_device_train_batch_size": 6, "after": lambda trainer: trainer.args.per_device_train_batch_size}
    unbroken = run_trainer(1, tmp_path / "run", **settings)
    resumed = resumed_copy(tmp_path, 3, 3, "zero2", **settings)
    assert_same_run(resumed, unbroken, after=3)
    assert resumed.warnings == [
        "Keeping the global batch of 12: saved as 1 x batch 6 x accumulation 2, "
        "resuming as 3 x batch 4 x accumulation 1."
    ]
    assert resumed.extra == 6


def test_batch_and_accumulation_may_trade_places(tmp_path):
    unbroken = run_trainer(
        2,
        tmp_path / "run",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        data=Samples(48),
    )
    resumed = resumed_copy(
        tmp_path,
        3,
        2,
        "zero2",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=1,
        num_train_epochs=1,
        data=Samples(48),
    )
    assert_same_run(resumed, unbroken, after=3)
    assert not resumed.warnings


def test_resume_in_warm_up_at_an_epochs_end_and_in_a_later_epoch(tmp_path):
    settings = {"warmup_steps": 4, "save_steps": 1}
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    for step, world in [(2, 3), (5, 1), (5, 2), (7, 2), (7, 1)]:
        resumed = resumed_copy(tmp_path, step, world, "ddp", **settings | {"save_steps": 1})
        assert_same_run(resumed, unbroken, after=step, tolerance=0 if world == 2 else 1e-4)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_last_step_that_is_padded_or_cut_short_keeps_its_samples(tmp_path, drop_last):
    settings = {"data": Samples(57), "dataloader_drop_last": drop_last}
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    for world in (1, 3):
        assert_same_run(resumed_copy(tmp_path, 3, world, "ddp", **settings), unbroken, after=3)


def test_a_second_resize_follows_the_first(tmp_path):
    settings = {"data": Samples(53)}
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    resumed_copy(tmp_path, 3, 1, "zero2", stop=7, **settings)
    assert_same_run(run_trainer(3, tmp_path / "resumed", "ddp", resume=True, **settings), unbroken, after=7)


@pytest.mark.parametrize("length", [1000, 48])
def test_a_stream_goes_on_at_the_next_sample(tmp_path, length):
    settings = {"data": Stream(length), "max_steps": 9}
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    for step, world in [(3, 1), (6, 3)]:
        assert_same_run(resumed_copy(tmp_path, step, world, "ddp", **settings), unbroken, after=step)


def test_numbers_in_the_deepspeed_config_are_kept_in_step(tmp_path):
    keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    written = dict(zip(keys, (12, 3, 2)))
    schedule = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    written |= {"scheduler": {"type": "WarmupDecayLR", "params": schedule}, "unified_checkpoint": True}
    settings = {"ds_extra": written, "unified_checkpoint": False, "warmup_steps": 4}
    unbroken = run_trainer(2, tmp_path / "run", "zero2", **settings)
    settings["after"] = lambda trainer: tuple(getattr(trainer.model_wrapped, key)() for key in keys)
    resumed = resumed_copy(tmp_path, 3, 1, "zero2", **settings)
    assert_same_run(resumed, unbroken, after=3)
    assert resumed.extra == (12, 3, 4)


def test_dropout_is_exact_on_the_same_ranks_and_each_rank_has_a_repeatable_stream_on_others(tmp_path):
    class Draws(TrainerCallback):
        def on_step_end(self, *_, **__):
            draws.append(torch.rand(1).item())

    draws = []
    settings = {
        "make_model": lambda: models.llama(attention_dropout=0.3),
        "trainer_keywords": {"callbacks": [Draws()]},
        "after": lambda trainer: draws,
        "max_steps": 6,
    }
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    assert_same_run(resumed_copy(tmp_path, 3, 2, "ddp", **settings), unbroken, after=3, tolerance=0)
    resumed_copy(tmp_path, 3, 1, "ddp", stop=4, **settings)
    checkpoint = str(tmp_path / "resumed" / "checkpoint-4")
    first, again = (run_ranks(3, fit, tmp_path / name, resume=checkpoint, **settings) for name in "ab")
    assert len({tuple(record.extra) for record in first}) == 3
    assert [(r.extra, r.losses) for r in first] == [(r.extra, r.losses) for r in again]


def test_grouping_by_length_gives_each_step_its_samples_on_any_layout(tmp_path):
    def of_some_length(number):
        return {name: ids[: 3 + number * 7 % 4] for name, ids in Samples()[number].items()}

    def padded(samples):
        fill = {"input_ids": 0, "labels": -100}
        return {name: pad_sequence([s[name] for s in samples], True, value) for name, value in fill.items()}

    settings = {"train_sampling_strategy": "group_by_length", "data": list(map(of_some_length, range(60)))}
    settings["trainer_keywords"] = {"data_collator": padded}
    unbroken = run_trainer(2, tmp_path / "run", **settings)
    same = resumed_copy(tmp_path, 6, 2, "ddp", **settings)
    assert_same_run(same, unbroken, after=6, tolerance=0)
    assert not same.warnings
    other = resumed_copy(tmp_path, 3, 3, "ddp", **settings)
    assert not any("may repeat" in line for line in other.warnings)
    assert [other.samples[step] for step in (4, 5)] == [unbroken.samples[step] for step in (4, 5)]
    assert other.seen(after=5) == dict.fromkeys(range(60), 1)
    again = run_trainer(1, tmp_path / "again", resume=str(tmp_path / "resumed" / "checkpoint-6"), **settings)
    assert again.samples == {step: other.samples[step] for step in range(7, 11)}


def test_a_batch_sampler_that_only_extends_torchs_keeps_its_steps(tmp_path):
    class EpochBatchSampler(torch.utils.data.BatchSampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

    def use_it(trainer):
        def get_train_dataloader():
            order = torch.utils.data.RandomSampler(trainer.train_dataset)
            batches = EpochBatchSampler(order, trainer.args.train_batch_size, drop_last=False)
            return trainer.accelerator.prepare(
                torch.utils.data.DataLoader(trainer.train_dataset, batch_sampler=batches)
            )

        trainer.get_train_dataloader = get_train_dataloader

    unbroken = run_trainer(2, tmp_path / "run", before=use_it)
    resumed = resumed_copy(tmp_path, 3, 3, "ddp", before=use_it)
    assert_same_run(resumed, unbroken, after=3)
    assert not any("may repeat" in line for line in resumed.warnings)


def test_a_subclass_that_reads_stocks_generator_file_itself_resumes_exactly(tmp_path):
    class ReadsItself(Trainer):
        def _load_rng_state(self, checkpoint):
            random.setstate(torch.load(f"{checkpoint}/rng_state.pth")["python"])

        def training_step(self, *args):
            return super().training_step(*args) + torch.rand(())

    unbroken = run_trainer(1, tmp_path / "run", "plain", trainer_class=ReadsItself)
    resumed = resumed_copy(tmp_path, 3, 1, "plain", trainer_class=ReadsItself)
    assert_same_run(resumed, unbroken, after=3, tolerance=0)


def test_persistent_workers_do_not_change_a_later_epochs_order(tmp_path):
    settings = {"train_sampling_strategy": "group_by_length", "data": [Samples()[n] for n in range(24)]}
    settings |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "num_train_epochs": 3}
    unbroken = run_trainer(1, tmp_path / "run", **settings)
    assert_same_run(resumed_copy(tmp_path, 6, 1, "ddp", **settings), unbroken, after=6, tolerance=0)


def test_a_batch_that_was_lowered_to_fit_stays_lowered(tmp_path):
    def limit_memory(trainer):
        def training_step(model, inputs, *rest):
            if len(inputs["input_ids"]) > 5:
                raise RuntimeError("CUDA out of memory.")
            return stock(model, inputs, *rest)

        stock, trainer.training_step = trainer.training_step, training_step

    settings = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 6, "auto_find_batch_size": True}
    settings |= {"before": limit_memory, "max_steps": 5}
    unbroken = run_trainer(1, tmp_path / "run", "plain", **settings)
    assert_same_run(resumed_copy(tmp_path, 3, 1, "plain", **settings), unbroken, after=3, tolerance=0)
