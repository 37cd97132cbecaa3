"""Runs that change what they train, resumes that change the settings, and modules that keep state of their own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import unified_ckpt
from tests.support.engines import Layout, make_engine, train
from tests.support.ranks import error_of, logged, run_ranks
from unified_ckpt import MismatchError, ShapeMismatchError


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))


def run(model, optimizer, steps, before_step=lambda *_: None, scheduler=None):
    for step in steps:
        before_step(step, model, optimizer)
        model.zero_grad()
        model(torch.full((2, 3), step / 4)).sin().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def only_the_first(seed):
    model = layers(seed)
    model[1:].requires_grad_(False)
    return model, torch.optim.AdamW(model[0].parameters(), lr=0.1)


def thaw(model, optimizer):
    model[1].requires_grad_(True)
    optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.03})
    optimizer.thawed = True


def thaw_at_step_2(step, model, optimizer):
    if step == 2:
        thaw(model, optimizer)


def thaw_from_step_2(step, model, optimizer):
    if step >= 2 and not hasattr(optimizer, "thawed"):
        thaw(model, optimizer)


def take_turns(step, model, optimizer):
    if step % 3 == 0:
        active = model[step // 3 % 2]
        model.requires_grad_(False), active.requires_grad_(True)
        optimizer.param_groups[0]["params"] = list(active.parameters())


def test_a_resume_repeats_what_the_run_had_thawed_added_or_swapped(tmp_path):
    def work():
        # Trainer, Accelerate and engines look at a job when it starts. A save at step 0 does the same.
        for change, seen_at_start in [(thaw_at_step_2, False), (thaw_from_step_2, True), (take_turns, True)]:
            first, second = only_the_first(1), only_the_first(2)
            if seen_at_start:
                unified_ckpt.save(tmp_path, *first)
            run(*first, range(4), change)
            unified_ckpt.save(tmp_path, *first)
            with logged() as warnings:
                unified_ckpt.load(tmp_path, *second)
            assert torch.equal(run(*second, range(4, 8), change), run(*first, range(4, 8), change)), change
            assert len(warnings) == 1 and "thaws 1.bias, 1.weight" in warnings[0]

    run_ranks(1, work)


def test_a_job_that_the_run_never_had_is_refused_and_trained_layers_are_never_left_out(tmp_path):
    def work():
        model = layers(1)
        optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model[:2]])
        run(model, optimizer, range(2))
        model[1:].requires_grad_(False)
        unified_ckpt.save(tmp_path, model, optimizer, exclude_frozen_parameters=True)
        return error_of(unified_ckpt.load, tmp_path, *only_the_first(2))

    kind, message = run_ranks(1, work)[0]
    assert kind is MismatchError and "1.weight, 1.bias: saved with optimizer state" in message
    assert sorted(unified_ckpt.open(tmp_path).weights) == ["0.bias", "0.weight", "1.bias", "1.weight"]


def scheduled(seed, lr, weight_decay):
    model = layers(seed)
    optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": []}], lr=lr, weight_decay=weight_decay)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)


def test_other_settings_are_reported_with_both_values_or_taken(tmp_path):
    def resume(lr, weight_decay, **options):
        model, optimizer, scheduler = scheduled(2, lr, weight_decay)
        with logged() as warnings:
            unified_ckpt.load(tmp_path, model, optimizer, scheduler=scheduler, **options)
        rates = [group["lr"] for group in optimizer.param_groups]
        run(model, optimizer, [2], scheduler=scheduler)
        return warnings, [*rates, optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]]

    def work():
        model, optimizer, scheduler = scheduled(1, 0.8, 0.1)
        run(model, optimizer, range(2), scheduler=scheduler)
        unified_ckpt.save(tmp_path, model, optimizer, scheduler=scheduler)
        return resume(0.8, 0.1), resume(0.4, 0.3), resume(0.4, 0.3, optimizer_settings="new")

    same, kept, new = run_ranks(1, work)[0]
    assert same == ([], [0.2, 0.2, 0.1, 0.1]) and new == ([], [0.1, 0.1, 0.05, 0.3])
    assert kept[1] == same[1]
    (warning,) = kept[0]
    assert "lr 0.8 (this job has 0.4)" in warning and "weight_decay 0.1 (this job has 0.3)" in warning
    assert 'optimizer_settings="new"' in warning


def test_a_rate_that_the_script_moves_by_hand_is_no_change(tmp_path):
    def work():
        first, second, third = only_the_first(1), only_the_first(2), only_the_first(2)
        first[1].param_groups[0]["lr"] = 0.004
        unified_ckpt.save(tmp_path, *first)
        third[1].param_groups[0]["lr"] = 0.7
        with logged() as warnings:
            unified_ckpt.load(tmp_path, *second)
            unified_ckpt.load(tmp_path, *third, optimizer_settings="new")
        return warnings, second[1].param_groups[0]["lr"], third[1].param_groups[0]["lr"]

    assert run_ranks(1, work) == [([], 0.004, 0.7)]


def test_one_optimizer_over_wrapped_children_and_a_parameter_outside_the_model(tmp_path):
    def build(wrap, seed):
        model = nn.ModuleDict({"unet": wrap(layers(seed)), "text": wrap(layers(seed + 1))})
        temperature = nn.Parameter(torch.rand(2))
        return model, torch.optim.AdamW([*model.parameters(), temperature], lr=0.1), temperature

    def losses(model, optimizer, temperature):
        for _ in range(2):
            optimizer.zero_grad()
            loss = (model["unet"](model["text"](torch.ones(1, 3))).sum() * temperature).sin().sum()
            loss.backward()
            optimizer.step()
            yield loss.item()

    def work():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        first, second = build(DistributedDataParallel, 1), build(lambda child: fully_shard(child, mesh=mesh), 5)
        list(losses(*first))
        unified_ckpt.save(tmp_path, *first[:2])
        unified_ckpt.load(tmp_path, *second[:2])
        assert list(losses(*second)) == pytest.approx(list(losses(*first)), abs=1e-6)

    run_ranks(2, work)
    assert "unet.0.weight" in unified_ckpt.open(tmp_path).weights


class Counting(nn.Linear):
    """Adds a number to its state dict, and derives a cache from its weight when it is loaded."""

    def __init__(self):
        super().__init__(3, 3)
        self.calls = self.loads = 0
        self.register_load_state_dict_post_hook(Counting.count_load)

    def count_load(self, incompatible_keys):
        self.loads += 1

    def forward(self, x=None, **_):
        self.calls += 1
        return {"loss": super().forward(torch.ones(3)).sum().sin() / self.calls}

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "calls"] = torch.tensor(self.calls)

    def _load_from_state_dict(self, state_dict, prefix, *rest):
        self.calls = int(state_dict.pop(prefix + "calls"))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def test_a_modules_own_entries_and_load_hooks(tmp_path):
    def work():
        first, second = (make_engine(Layout(2, stage), Counting, seed=stage) for stage in (2, 3))
        train(first, range(3))
        first.save_unified(tmp_path)
        second.load_unified(tmp_path)
        assert (second.module.calls, second.module.loads) == (3, 1)
        assert train(second, range(2)) == pytest.approx(train(first, range(2)), abs=1e-6)

    run_ranks(2, work)


class Growing(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Parameter(torch.rand(rows, 3))

    def forward(self, x):
        return x @ self.table.t()

    def _load_from_state_dict(self, state_dict, prefix, *rest):
        self.table.data = self.table.new_empty(state_dict[prefix + "table"].shape)
        self.table.data.copy_(state_dict[prefix + "table"])
        super()._load_from_state_dict(state_dict, prefix, *rest)


def test_a_module_that_resizes_itself_when_loaded_does_so_and_no_other(tmp_path):
    def build(rows, width=3):
        model = nn.Sequential(nn.Linear(3, 3), Growing(rows))
        model.spare = nn.Parameter(torch.zeros(width))
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def work():
        first, second, wrong = build(5), build(2), build(2, width=4)
        run(*first, range(2))
        unified_ckpt.save(tmp_path, *first)
        unified_ckpt.load(tmp_path, *second)
        assert torch.equal(run(*second, range(2, 4)), run(*first, range(2, 4)))
        return error_of(unified_ckpt.load, tmp_path, *wrong), len(wrong[0][1].table)

    (kind, message), rows = run_ranks(1, work)[0]
    assert kind is ShapeMismatchError and "spare" in message and "table" not in message and rows == 2


def test_a_scaler_returns_through_its_own_state_dict(tmp_path):
    class Patient(torch.amp.GradScaler):
        overflows = 0

        def state_dict(self):
            return super().state_dict() | {"overflows": self.overflows}

        def load_state_dict(self, state):
            self.overflows = state["overflows"]
            super().load_state_dict(state)

    def work():
        for scaler_class in (torch.amp.GradScaler, Patient):
            first, second = scaler_class("cpu", init_scale=8.0), scaler_class("cpu")
            first.set_growth_interval(7)
            first.overflows = 3
            unified_ckpt.save(tmp_path, *only_the_first(1), scaler=first)
            unified_ckpt.load(tmp_path, *only_the_first(2), scaler=second)
            assert second.state_dict() == first.state_dict()

    run_ranks(1, work)
