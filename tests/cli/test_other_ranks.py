"""State that ties a checkpoint to its ranks: what `inspect --ranks` foretells, and what other commands do."""

import pytest
import torch

import unified_ckpt
from tests.adapters.test_unusual_optimizers import Job, folder_of, redundancy_free, resumed, unbroken
from tests.support import models, optimizers
from tests.support.engines import adamw
from tests.support.ranks import logged, run_ranks
from tests.support.stock import command, report
from tests.support.trainers import resumed_copy, run_trainer

CASES = [
    (2, adamw),
    (2, optimizers.NovoGrad),
    (2, optimizers.Anchored),
    ("ddp", optimizers.Warm),
    ("ddp", optimizers.Factored),
    (2, optimizers.Factored),
    ("ddp", optimizers.Lookahead),
    ("ddp", redundancy_free),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("optimizers")
    return root, run_ranks(2, lambda: [unbroken(root, *case) for case in CASES])[0]


@pytest.mark.slow
def test_the_forecast_is_what_a_load_then_does(saved):
    def refusal(case):
        try:
            resumed(root, *case)
        except unified_ckpt.MismatchError as error:
            return str(error)

    root, _ = saved
    errors = run_ranks(3, lambda: list(map(refusal, CASES)))[0]
    assert None in errors and any(errors)
    for case, error in zip(CASES, errors):
        found = report("inspect", folder_of(root, *case), "--ranks", 3, code=5 if error else 0)["resume"]
        assert bool(found["obstacles"]) == bool(error), case
        command("inspect", folder_of(root, *case), "--ranks", 2)


@pytest.mark.slow
def test_a_converted_copy_gives_each_rank_its_own_state(saved, tmp_path):
    root, losses = saved
    for case in CASES:
        command("convert", folder_of(root, *case), folder_of(tmp_path, *case))
        command(
            "convert", folder_of(root, *case), folder_of(tmp_path / "small", *case), "--optimizer-precision", "int8"
        )
        command("verify", folder_of(tmp_path / "small", *case))
    assert run_ranks(2, lambda: [resumed(tmp_path, *case) for case in CASES])[0] == losses


@pytest.mark.parametrize(
    "case, said", [((2, optimizers.NovoGrad), "total differ"), (("ddp", optimizers.Warm), "count")]
)
def test_an_optimizer_file_names_the_state_that_it_cannot_hold(case, said, saved, tmp_path):
    def gather():
        job = Job(*case, seed=1)
        job.train(range(1))
        with logged() as warnings:
            unified_ckpt.gather_optimizer(tmp_path / "live.pt", *job.parts)
            job.save(tmp_path / "step", gather_optimizer=True)
        return [text for text in warnings if said in text and ".pt has no place" in text]

    folder = folder_of(saved[0], *case)
    assert said in command("inspect", folder)
    assert said in command("export", folder, "--optimizer", tmp_path / "optimizer.pt")
    assert len(run_ranks(2, gather)[0]) == 2


def test_the_forecast_has_the_batch_that_trainer_takes_and_the_size_of_the_state(tmp_path):
    def settings(trainer):
        return trainer.model_wrapped.train_micro_batch_size_per_gpu(), trainer.model_wrapped.train_batch_size()

    run_trainer(2, tmp_path / "run", "zero2", stop=1, bf16=True)
    found = report("inspect", tmp_path / "run", "--ranks", 3)["resume"]
    taken = resumed_copy(tmp_path, 1, 3, "zero2", stop=2, bf16=True, after=settings).extra
    assert (found["batch"]["per_device"], found["batch"]["total"]) == taken == (2, 12) and not found["cautions"]
    count = sum(map(torch.numel, models.llama().parameters()))
    assert found["bytes_per_rank"]["optimizer_sharded"] == 2 * count + 12 * count // 3
    text = command("inspect", tmp_path / "run", "--ranks", 5)
    assert "5 x batch 3 x accumulation 2 = 30" in text and "changes from 12 to 30" in text
    assert "--ranks" in command("inspect", tmp_path / "run", "--ranks", 0, code=2)


@pytest.mark.slow
def test_the_forecast_knows_of_a_part_that_differs_by_rank_and_of_a_trainer_without_its_optimizer(tmp_path):
    class Statistics:
        def state_dict(self):
            return {"mean": torch.tensor([float(torch.distributed.get_rank())])}

        def load_state_dict(self, state):
            pass

    def register(trainer):
        trainer.register_for_checkpointing(statistics=Statistics())

    run_trainer(2, tmp_path, "ddp", stop=1, save_only_model=True, before=register)
    only_model, by_rank = report("inspect", tmp_path, "--ranks", 3, code=5)["resume"]["obstacles"]
    assert "load_optimizer_states" in only_model and "'statistics'" in by_rank and "rank_state" in by_rank
