"""When the global batch changes, no sample is repeated or skipped and the learning rate carries on."""

import random
from collections import Counter
from fractions import Fraction
from itertools import pairwise

import pytest

from tests.support.trainers import Samples, Stream, assert_same_run, resumed_copy, run_trainer
from unified_ckpt.integrations.trainer.position import Batch, DataPosition, RunLength, continued, deal

SMALLER = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}


def assert_decays_on(resumed, unbroken, after):
    rates = list(resumed.rates.values())
    assert rates[0] == unbroken.rates[after + 1]
    assert all(later < earlier for earlier, later in pairwise(rates))
    # Linear decay reaches zero one step after the last.
    assert rates[-1] == pytest.approx(rates[0] / len(rates))


@pytest.mark.parametrize(
    "world, backend, changes, reason",
    [
        (2, "zero2", SMALLER, "12 to 8, since the batch settings were changed"),
        (3, "ddp", {"unified_checkpoint_config": {"global_batch": "new"}}, '12 to 18, since global_batch is "new"'),
    ],
)
def test_each_remaining_sample_is_seen_once(tmp_path, world, backend, changes, reason):
    unbroken = run_trainer(2, tmp_path / "run")
    resumed = resumed_copy(tmp_path, 3, world, backend, **changes)
    assert resumed.seen() == unbroken.seen(after=3)
    assert_decays_on(resumed, unbroken, after=3)
    assert len(resumed.warnings) == 1 and reason in resumed.warnings[0]


def test_a_batch_that_cannot_be_kept_is_rescaled(tmp_path):
    settings = {"per_device_train_batch_size": 2}
    unbroken = run_trainer(2, tmp_path / "run", data=Samples(48), **settings)
    resumed = resumed_copy(tmp_path, 9, 3, "ddp", data=Samples(48), **settings)
    assert resumed.seen() == unbroken.seen(after=9)
    assert "8 cannot be split among 3 replicas" in resumed.warnings[0]


def test_a_fixed_max_steps_means_the_same_data_and_later_resizes_follow(tmp_path):
    unbroken = run_trainer(2, tmp_path / "run", max_steps=9)
    whole = resumed_copy(tmp_path, 3, 2, "ddp", "whole", max_steps=9, **SMALLER)
    assert whole.seen() == unbroken.seen(after=3)
    assert_decays_on(whole, unbroken, after=3)

    first = resumed_copy(tmp_path, 3, 2, "ddp", max_steps=9, stop=5, **SMALLER)
    kept = run_trainer(1, tmp_path / "resumed", "zero2", resume=True, max_steps=9, stop=8, **SMALLER)
    assert (first.samples | kept.samples) == {step: whole.samples[step] for step in range(4, 9)}
    assert (first.rates | kept.rates) == {step: whole.rates[step] for step in range(4, 9)}
    again = run_trainer(2, tmp_path / "resumed", resume=True, max_steps=9, per_device_train_batch_size=4)
    assert first.seen() + kept.seen() + again.seen() == unbroken.seen(after=3)
    assert_decays_on(again, whole, after=8)


def test_warm_up_is_stretched_rather_than_restarted(tmp_path):
    unbroken = run_trainer(2, tmp_path / "run", warmup_steps=5)
    resumed = resumed_copy(tmp_path, 3, 1, "ddp", warmup_steps=5, unified_checkpoint_config={"global_batch": "new"})
    # Half the batch: every second step stands where a step of the unbroken run did.
    assert list(resumed.rates.values())[::2] == pytest.approx([unbroken.rates[step] for step in range(4, 11)])


def test_a_scheduler_of_deepspeed_is_rescaled_too(tmp_path):
    schedule = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    settings = {"ds_extra": {"scheduler": {"type": "WarmupDecayLR", "params": schedule}}, "warmup_steps": 2}
    unbroken = run_trainer(2, tmp_path / "run", "zero1", **settings)
    resumed = resumed_copy(tmp_path, 3, 1, "zero1", unified_checkpoint_config={"global_batch": "new"}, **settings)
    assert list(resumed.rates.values()) == [unbroken.rates[step] for step in range(4, 11) for _ in range(2)]


def test_a_stream_goes_on_at_a_sample_inside_a_batch(tmp_path):
    unbroken = run_trainer(2, tmp_path / "run", data=Stream(), max_steps=7)
    resumed = resumed_copy(tmp_path, 3, 2, "ddp", data=Stream(), max_steps=7, **SMALLER)
    assert resumed.seen() == unbroken.seen(after=3) == Counter(range(36, 84))
    assert_decays_on(resumed, unbroken, after=3)


def test_a_finished_run_says_so_and_a_longer_one_goes_on(tmp_path):
    run_trainer(2, tmp_path / "run", max_steps=3)
    finished = resumed_copy(tmp_path, 3, 3, "ddp", max_steps=3)
    assert not finished.samples and any("step 3 of 3: this run has already finished" in w for w in finished.warnings)
    constant = {"lr_scheduler_type": "constant"}
    unbroken = run_trainer(2, tmp_path / "long", max_steps=6, **constant)
    run_trainer(2, tmp_path / "run", max_steps=3, **constant)
    assert_same_run(resumed_copy(tmp_path, 3, 1, "ddp", max_steps=6, **constant), unbroken, after=3)


def test_a_changed_dataset_or_seed_is_warned_of(tmp_path):
    run_trainer(1, tmp_path / "run", stop=3)
    shorter = resumed_copy(tmp_path, 3, 1, "ddp", data=Samples(42))
    assert "had 60 samples" in shorter.warnings[0] and "has 42 now" in shorter.warnings[0]
    assert shorter.seen().total() == 42 - 18 + 42
    assert "The seed has changed" in resumed_copy(tmp_path, 3, 1, "ddp", seed=7, stop=4).warnings[0]


def test_any_chain_of_resizes_walks_each_epoch_once_and_ends_with_the_schedule():
    chance = random.Random(0)

    def fresh(length, epochs):
        batch = Batch(chance.randint(1, 5), chance.randint(1, 3), chance.randint(1, 4))
        last = epochs * -(-length // batch.total)
        return DataPosition(batch, RunLength(-1, epochs), last, length, length, schedule_steps=last)

    for _ in range(300):
        length, epochs = chance.randint(30, 200), chance.randint(1, 3)
        course, seen = fresh(length, epochs), []
        total = course.schedule_steps
        while course.step < course.last_step:
            count = min(course.batch.total, length - course.samples)
            dealt = deal(count, course.batch, course.batch.replicas)
            assert all(1 <= len(places) <= course.batch.per_device for places in dealt)
            assert len(dealt) % course.batch.replicas == 0
            seen += [(course.epoch, course.samples + place) for places in dealt for place in places if place < count]
            course = DataPosition.from_record(course.after(1).record())
            if chance.random() < 0.2 and course.step < course.last_step:
                course = continued(course, fresh(length, epochs), drop_last=False, portable=True)
        assert seen == [(epoch, sample) for epoch in range(epochs) for sample in range(length)]
        assert course.schedule_at == Fraction(total)


def test_a_shuffled_hub_stream_keeps_its_order_in_a_later_epoch(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([Samples()[n] for n in range(48)]).with_format("torch")
    settings = {"data": rows.to_iterable_dataset(num_shards=8).shuffle(seed=0, buffer_size=1), "max_steps": 16}
    unbroken = run_trainer(1, tmp_path / "run", "plain", save_steps=11, **settings)
    resumed = resumed_copy(
        tmp_path, 11, 1, "plain", per_device_train_batch_size=5, gradient_accumulation_steps=1, **settings
    )
    assert resumed.seen() == unbroken.seen(after=11)
