"""What Accelerate's own `save_state` writes."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from transformers import get_cosine_schedule_with_warmup

import unified_ckpt
from tests.integrations.test_accelerate import Epochs
from tests.support import models
from tests.support.engines import Layout
from tests.support.oracle import assert_same_state, engine_state, torch_state
from tests.support.ranks import logged, run_ranks
from tests.support.stock import command, flip, report


def job(make, seed):
    model = models.build(make, seed)
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def step(model, optimizer):
    model(**models.batch(0))["loss"].backward()
    optimizer.step()


def small():
    return models.Odd(vocabulary=models.VOCABULARY + 2)


def test_further_models_are_parts_with_their_own_optimizers(tmp_path):
    def work():
        accelerator, epochs = Accelerator(cpu=True, unified_checkpoint=False), Epochs()
        # The first model has no optimizer, so the numbers of the files do not match.
        teacher, student, critic = models.build(models.gpt2, 1), job(models.Odd, 2), job(small, 3)
        for pair in (student, critic):
            step(*pair)
        accelerator.prepare(teacher, *student, *critic, torch.optim.lr_scheduler.StepLR(student[1], 7))
        accelerator.register_for_checkpointing(epochs)
        accelerator.save_state(tmp_path / "stock", safe_serialization=False)
        return torch_state(*student), torch_state(*critic), teacher.state_dict()

    student, critic, teacher = run_ranks(1, work)[0]
    found = report("inspect", tmp_path / "stock")
    assert list(found["parts"]) == ["model_1", "model_2"] and found["optimizer"] is None
    assert "scheduler" in found["parts"]["model_1"]["sections"] and "registered" in found["sections"]
    command("convert", tmp_path / "stock", tmp_path / "ours")
    for folder in ("stock", "ours"):
        main, parts = models.build(models.gpt2, 4), {"model_1": job(models.Odd, 5), "model_2": job(small, 6)}
        unified_ckpt.load(tmp_path / folder, main, parts=parts)
        torch.testing.assert_close(main.state_dict(), teacher, rtol=0, atol=0)
        assert_same_state(torch_state(*parts["model_1"]), student)
        assert_same_state(torch_state(*parts["model_2"]), critic)
    flip(tmp_path / "stock/pytorch_model_2.bin", critic["weight/up.weight"].numpy().tobytes())
    assert "pytorch_model_2.bin" in command("verify", tmp_path / "stock", code=4)
    (tmp_path / "stock/pytorch_model_1.bin").unlink()
    assert "lacks model number 1" in command("inspect", tmp_path / "stock", code=4)


def test_one_optimizer_over_two_models_is_not_dropped_in_silence(tmp_path):
    def work():
        accelerator = Accelerator(cpu=True, unified_checkpoint=False)
        pair = torch.nn.Linear(2, 3), torch.nn.Linear(3, 4)
        accelerator.prepare(*pair, torch.optim.SGD([p for model in pair for p in model.parameters()]))
        accelerator.save_state(tmp_path / "stock")

    run_ranks(1, work)
    assert "optimizer.bin" in command("convert", tmp_path / "stock", tmp_path / "ours", code=5)
    assert report("convert", tmp_path / "stock", tmp_path / "ours", "--allow-no-optimizer")["parts"] == ["model_1"]


@pytest.mark.slow
def test_further_engines_are_parts(tmp_path):
    def work():
        PartialState(cpu=True)
        configs = {name: Layout(1, stage).ds_config() for name, stage in (("actor", 2), ("critic", 1))}
        plugins = {name: DeepSpeedPlugin(c | {"gradient_accumulation_steps": 1}) for name, c in configs.items()}
        accelerator, engines = Accelerator(deepspeed_plugins=plugins, unified_checkpoint=False), []
        for seed, name in enumerate(plugins):
            accelerator.state.select_deepspeed_plugin(name)
            engines.append(engine := accelerator.prepare(*job(models.Odd, seed))[0])
            engine.backward(engine(**models.batch(0))["loss"])
            engine.step()
        accelerator.save_state(tmp_path)
        return [engine_state(engine) for engine in engines]

    expected, (actor, critic) = run_ranks(1, work)[0], (job(models.Odd, seed) for seed in (5, 6))
    unified_ckpt.load(tmp_path, *actor, parts={"model_1": critic})
    for loaded, state in zip((actor, critic), expected):
        assert_same_state(torch_state(*loaded), state)


def test_a_stock_save_keeps_its_schedule_on_another_number_of_processes(tmp_path):
    schedules = {
        "lambda": lambda optimizer, world: get_cosine_schedule_with_warmup(optimizer, 2 * world, 8 * world),
        "stateful": lambda optimizer, world: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8 * world),
    }

    def run(name, load_from=None):
        accelerator, rates = Accelerator(cpu=True, unified_checkpoint=load_from is not None), []
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        model, optimizer, scheduler = accelerator.prepare(
            model, optimizer, schedules[name](optimizer, dist.get_world_size())
        )
        assert type(model).__name__ == "DistributedDataParallel"
        if load_from:
            accelerator.load_state(tmp_path / name / load_from)
        for number in range(3 if load_from else 0, 6):
            accelerator.backward(model(torch.ones(2)).sum())
            optimizer.step()
            scheduler.step()
            rates.append(optimizer.param_groups[0]["lr"])
            if number == 2:
                accelerator.save_state(tmp_path / name / "stock")
                if accelerator.is_main_process:
                    accelerator.save_state(tmp_path / name / "main alone")
        return rates[-3:]

    def resume():
        with logged() as warnings:
            return {(n, f): run(n, f) for n in schedules for f in ("stock", "main alone", "converted")}, warnings

    unbroken = run_ranks(2, lambda: {name: run(name) for name in schedules})[0]
    assert unbroken["lambda"][0] == pytest.approx(0.0375)
    for name in schedules:
        command("convert", tmp_path / name / "stock", tmp_path / name / "converted")
    for world in (3, 2):
        resumed, warnings = run_ranks(world, resume)[0]
        assert not [text for text in warnings if "schedule" in text]
        for (name, folder), rates in resumed.items():
            assert rates == pytest.approx(unbroken[name]), (world, name, folder)
