"""A resume of the newest checkpoint reads it once, and still goes back to the one before if it meets damage."""

import shutil

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback

import unified_ckpt
from tests.support import models
from tests.support.faults import data_file
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, run_ranks
from tests.support.stock import flip
from tests.support.trainers import assert_same_run, fit, merged, run_trainer
from unified_ckpt.storage import LocalStore

# Five steps an epoch, so the two saves are in different epochs, and the second is of a finished run.
SETTINGS = {"save_steps": 3, "max_steps": 6, "save_total_limit": 2}


def wide():
    """Large enough for the tensors to outweigh the small state."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=models.VOCABULARY, **sizes))


class Tally(TrainerCallback):
    """A part that notes each state that it is given."""

    def __init__(self):
        self.steps, self.given = 0, []

    def on_step_end(self, args, state, control, **_):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        self.given.append(self.steps)


def with_tally(trainer):
    trainer.tally = Tally()
    trainer.add_callback(trainer.tally)
    trainer.register_for_checkpointing(tally=trainer.tally)


def damage_a_weight(folder):
    """Only the load of the tensors, or a verification of all, meets this."""
    row = unified_ckpt.open(folder).weights["lm_head.weight"][0]
    needle = row.numpy().tobytes()
    flip(next(path for path in data_file(folder, 0).parent.iterdir() if needle in path.read_bytes()), needle)


def resume_counting(folder, world, backend, **settings):
    """The run, and the bytes that all ranks have read of the data files of each checkpoint."""

    def work():
        read = {}

        def counted(method):
            def call(store, name, offset, buffer):
                step = int(store.location.split("checkpoint-")[-1].split("/")[0])
                read[step] = read.get(step, 0) + len(buffer)
                method(store, name, offset, buffer)

            return call

        LocalStore.read_into, LocalStore.read_once = counted(LocalStore.read_into), counted(LocalStore.read_once)
        return fit(folder, backend, resume=True, **settings), read

    records, reads = zip(*run_ranks(world, work))
    return merged(records), {step: sum(read.get(step, 0) for read in reads) for step in (3, 6)}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("unified-*/*"))


@pytest.mark.parametrize("world, backend", [(1, "plain"), pytest.param(2, "zero3", marks=pytest.mark.slow)])
def test_it_is_read_once_and_damage_leaves_nothing_behind(tmp_path, world, backend):
    settings = SETTINGS | {"make_model": wide, "before": with_tally}
    if world == 1:
        settings["per_device_train_batch_size"] = 6
    settings["after"] = lambda trainer: (trainer.tally.given, trainer.tally.steps, trainer.state.log_history)
    unbroken = run_trainer(world, tmp_path, backend, **settings)
    size = size_of(tmp_path / "checkpoint-6")

    finished, read = resume_counting(tmp_path, world, backend, **settings)
    assert_same_state(finished.states["start"], unbroken.states[6])
    assert size <= read[3] + read[6] < 1.1 * size

    damage_a_weight(tmp_path / "checkpoint-6")
    resumed, read = resume_counting(tmp_path, world, backend, **settings)
    assert any("Passing over" in warning and "does not match its checksum" in warning for warning in resumed.warnings)
    assert_same_state(resumed.states["start"], unbroken.states[3])
    assert_same_run(resumed, unbroken, after=3, tolerance=0)
    assert_same_state(resumed.states["end"], unbroken.states["end"])
    given, steps, history = resumed.extra
    assert (given, steps) == ([3], 6) and history[:-1] == unbroken.extra[2][:-1]


@pytest.mark.slow
def test_each_checkpoint_that_is_passed_over_is_named_once(tmp_path):
    settings = {"save_steps": 1, "max_steps": 3}
    run_trainer(1, tmp_path, "plain", **settings)
    (tmp_path / "checkpoint-4").mkdir()
    for step in (2, 3):
        damage_a_weight(tmp_path / f"checkpoint-{step}")
    resumed = run_trainer(1, tmp_path, "plain", resume=True, **settings)
    passed = [warning.split()[2] for warning in resumed.warnings if warning.startswith("Passing over")]
    assert passed == [str(tmp_path / f"checkpoint-{step}") for step in (4, 3, 2)]
    assert list(resumed.samples) == [2, 3]


class ReadsItsOwnFile(Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        self.read_from = checkpoint
        super()._load_optimizer_and_scheduler(checkpoint)


@pytest.mark.slow
def test_it_is_verified_first_where_the_job_could_not_go_back(tmp_path):
    run, settings = tmp_path / "run", SETTINGS | {"per_device_train_batch_size": 6}
    unbroken = run_trainer(1, run, "plain", **settings)
    shutil.copytree(run, tmp_path / "whole")
    damage_a_weight(run / "checkpoint-6")
    own = {"trainer_class": ReadsItsOwnFile, "after": lambda trainer: trainer.read_from}
    resumed = run_trainer(1, run, "plain", resume=True, **settings, **own)
    assert resumed.extra == str(run / "checkpoint-3")
    assert_same_run(resumed, unbroken, after=3, tolerance=0)

    # The newest save has another global batch than the one before it.
    halved = settings | {"gradient_accumulation_steps": 1, "max_steps": 12}
    run_trainer(1, tmp_path / "whole", "plain", resume=True, stop=8, **halved)
    damage_a_weight(tmp_path / "whole" / "checkpoint-8")
    resumed = run_trainer(1, tmp_path / "whole", "plain", resume=True, stop=8, **halved)
    assert list(resumed.samples) == [7, 8] and any("changes from 12 to 6" in warning for warning in resumed.warnings)


def test_a_load_does_not_leave_the_bytes_of_one_that_failed(tmp_path):
    def work():
        model = models.build(models.llama, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        model.model.norm.weight.requires_grad = False
        model(**models.batch(0))["loss"].backward()
        optimizer.step()
        unified_ckpt.save(tmp_path / "whole", model, optimizer)
        unified_ckpt.save(tmp_path / "trained", model, optimizer, exclude_frozen_parameters=True)
        unified_ckpt.save(tmp_path / "damaged", model, optimizer)
        damage_a_weight(tmp_path / "damaged")
        errors = [
            error_of(unified_ckpt.load, tmp_path / "damaged", model, optimizer),
            error_of(unified_ckpt.load, tmp_path / "trained", model, optimizer),
            error_of(unified_ckpt.load, tmp_path / "whole", model, optimizer, load_optimizer_states=False),
        ]
        unified_ckpt.load(tmp_path / "whole", model, optimizer)
        unified_ckpt.load(tmp_path / "trained", model, optimizer)
        return errors

    damaged, without_frozen, without_moments = run_ranks(1, work)[0]
    assert damaged[0] is unified_ckpt.CorruptCheckpointError
    assert "A load that failed has changed model.norm.weight," in without_frozen[1]
    assert "A load that failed has changed the optimizer's state," in without_moments[1]
