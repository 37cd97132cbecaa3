"""Optimizers whose state is not just moments and a step. The oracle is the run that was never stopped."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import unified_ckpt
from tests.support import models, optimizers
from tests.support.engines import Layout, adamw, make_engine, train
from tests.support.plain import train_plain, wrapped
from tests.support.ranks import error_of, logged, run_ranks
from unified_ckpt import MismatchError, UnsupportedError


def redundancy_free(groups):
    return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=1e-2)


class Job:
    """A plain job under "ddp" or "fsdp2", or an engine at a ZeRO stage."""

    def __init__(self, backend, make_optimizer, seed):
        if isinstance(backend, int):
            layout = Layout(dist.get_world_size(), backend, optimizer=make_optimizer)
            self.parts = (make_engine(layout, models.llama, seed),)
        else:
            model, _ = wrapped(backend, seed)
            self.parts = model, make_optimizer(models.two_groups(model))

    def train(self, steps):
        return (train_plain if self.parts[1:] else train)(*self.parts, steps)

    def save(self, folder, **options):
        unified_ckpt.save(folder, *self.parts, **options).wait()

    def load(self, folder, **options):
        unified_ckpt.load(folder, *self.parts, **options)


def folder_of(root, backend, make_optimizer):
    return root / f"{make_optimizer.__name__}-{backend}"


def unbroken(root, backend, make_optimizer, **options):
    job = Job(backend, make_optimizer, seed=1)
    job.train(range(2))
    job.save(folder_of(root, backend, make_optimizer), **options)
    return job.train(range(2, 5))


def resumed(root, backend, make_optimizer, saved_on=None, **options):
    job = Job(backend, make_optimizer, seed=2)
    job.train([9])
    job.load(folder_of(root, backend if saved_on is None else saved_on, make_optimizer), **options)
    return job.train(range(2, 5))


def version_of(folder):
    return json.loads((folder / "unified_manifest.json").read_text())["version"]


def resume_exactly(root, cases, **options):
    losses = {}
    for backend, make_optimizer in cases:
        losses[backend, make_optimizer.__name__] = unbroken(root, backend, make_optimizer, **options)
        with logged() as warnings:
            assert resumed(root, backend, make_optimizer) == losses[backend, make_optimizer.__name__], make_optimizer
        assert not [warning for warning in warnings if "lossy" not in warning and "saved settings" not in warning]
    return losses


@pytest.mark.slow
def test_scalars_and_settings_that_differ_by_rank_return_to_each_and_are_refused_on_another_cut(tmp_path):
    cases = [(2, optimizers.NovoGrad), (3, optimizers.NovoGrad), ("fsdp2", optimizers.NovoGrad)]
    losses = run_ranks(2, resume_exactly, tmp_path, cases)[0]
    assert [version_of(folder_of(tmp_path, *case)) for case in cases] == [2, 2, 1]

    def elsewhere():
        job = Job(2, optimizers.NovoGrad, seed=2)
        refusal = error_of(job.load, folder_of(tmp_path, *cases[0]))
        assert not job.parts[0].basic_optimizer.state
        with logged() as warnings:
            job.load(folder_of(tmp_path, *cases[0]), rank_state="first")
        norms = [state["norm"].item() for state in job.parts[0].basic_optimizer.state.values()]
        return refusal, warnings, norms, resumed(tmp_path, "ddp", optimizers.NovoGrad, saved_on="fsdp2")

    (kind, message), warnings, norms, from_fsdp = run_ranks(1, elsewhere)[0]
    assert kind is MismatchError and "norm, total differed" in message and 'rank_state="first"' in message
    assert "first rank's" in warnings[0] and len(norms) == 2
    assert from_fsdp == pytest.approx(losses["fsdp2", "NovoGrad"], abs=1e-4)


def test_a_moment_that_is_a_single_zero_on_one_rank(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Module()
        model.weight, model.bias = nn.Parameter(torch.rand(8)), nn.Parameter(torch.zeros(8))
        model.forward = lambda **_: {"loss": (model.weight + model.bias - 2).square().sum()}
        return model

    def work():
        layout, one_group = (
            Layout(2, 2, optimizer=optimizers.Anchored),
            lambda model: [{"params": list(model.parameters())}],
        )
        first, second = (make_engine(layout, lambda seed=seed: build(seed), groups=one_group) for seed in (1, 2))
        train(first, range(2))
        first.save_unified(tmp_path)
        second.load_unified(tmp_path)
        assert train(second, range(2)) == train(first, range(2))
        return [state["start"].ndim for state in second.basic_optimizer.state.values()]

    assert run_ranks(2, work) == [[1], [0]]


@pytest.mark.slow
def test_what_an_optimizer_adds_to_its_state_dict_returns_on_any_layout(tmp_path):
    cases = [("ddp", optimizers.Warm), (2, optimizers.hooked), (3, optimizers.Warm)]
    losses = run_ranks(2, resume_exactly, tmp_path, cases, async_save=True)[0]

    def elsewhere():
        with logged() as warnings:
            unbroken(tmp_path, "ddp", adamw)
            Job("ddp", optimizers.Warm, seed=2).load(folder_of(tmp_path, "ddp", adamw))
        refusal = error_of(Job("ddp", adamw, seed=2).load, folder_of(tmp_path, "ddp", optimizers.Warm))
        return resumed(tmp_path, 3, optimizers.Warm, saved_on="ddp"), warnings, refusal

    sharded, warnings, (kind, message) = run_ranks(1, elsewhere)[0]
    assert sharded == pytest.approx(losses["ddp", "Warm"], abs=1e-4)
    assert any("does not hold Warm's count" in warning for warning in warnings)
    assert kind is MismatchError and "also kept count" in message
    assert [version_of(folder_of(tmp_path, "ddp", each)) for each in (adamw, optimizers.Warm)] == [1, 2]


WRAPPING = [optimizers.Lookahead, optimizers.Hiding]


@pytest.mark.parametrize(
    "backends, classes",
    [
        (["ddp"], [*WRAPPING, optimizers.Projecting, redundancy_free]),
        pytest.param(["fsdp2"], [*WRAPPING, optimizers.Factored], marks=pytest.mark.slow),
        pytest.param([2, 3], [*WRAPPING, optimizers.Projecting], marks=pytest.mark.slow),
    ],
    ids=["ddp", "fsdp2", "deepspeed"],
)
def test_state_that_cannot_be_recut_resumes_where_it_is_cut_alike(tmp_path, backends, classes):
    cases = [(backend, each) for backend in backends for each in classes]
    losses = run_ranks(2, resume_exactly, tmp_path, cases)[0]

    def on_three():
        for backend, each in cases:
            if backend == "ddp":
                assert resumed(tmp_path, backend, each) == pytest.approx(losses[backend, each.__name__], abs=1e-4)
                continue
            kind, message = error_of(Job(backend, each, seed=2).load, folder_of(tmp_path, backend, each))
            assert kind is MismatchError and each.__name__ in message and "Resume on the saved layout (2" in message

    run_ranks(3, on_three)


@pytest.mark.slow
def test_dtensors_of_another_shape_than_their_parameter_reshard(tmp_path):
    (losses,) = run_ranks(2, resume_exactly, tmp_path, [("fsdp2", optimizers.RowWise)])[0].values()
    for world, backend in [(3, "fsdp2"), (1, "ddp")]:
        got = run_ranks(world, resumed, tmp_path, backend, optimizers.RowWise, saved_on="fsdp2")[0]
        assert got == pytest.approx(losses, abs=1e-4)


def test_a_lossy_save_leaves_unknown_state_exact_and_nested_state_can_be_read(tmp_path):
    cases = [("ddp", optimizers.Projecting), ("ddp", optimizers.Hiding)]

    def work():
        for backend, each in cases:
            assert unbroken(tmp_path, backend, each, optimizer_precision="int4") == resumed(tmp_path, backend, each)
        job = Job("ddp", optimizers.Projecting, seed=1)
        job.train(range(2))
        job.save(tmp_path / "gathered", gather_optimizer=True)
        model, optimizer = job.parts
        return optimizer.state[model.module.lm_head.weight]["projector"].basis

    basis = run_ranks(1, work)[0]
    opened = unified_ckpt.open(tmp_path / "gathered").optimizer_state
    gathered = torch.load(tmp_path / "gathered" / "optimizer.pt", weights_only=True)["state"]
    for state in (opened, gathered):
        assert torch.equal(state["lm_head.weight"]["projector"]["basis"], basis)


def test_only_classes_of_the_optimizers_own_package_are_stored_or_rebuilt(tmp_path):
    def work():
        job = Job("ddp", optimizers.Projecting, seed=1)
        job.train([0])
        job.save(tmp_path / "good")
        model, optimizer = job.parts
        state = optimizer.state[model.module.lm_head.weight]
        for value in (lambda: 1, json.JSONDecoder()):
            state["projector"].helper = value
            yield error_of(job.save, tmp_path / "bad")
        # The same optimizer, as if it were defined in another package than the projector.
        elsewhere = type("Projecting", (torch.optim.Optimizer,), {"__module__": "other"})
        stranger = elsewhere(models.two_groups(model), {"lr": 1e-2})
        yield error_of(unified_ckpt.load, tmp_path / "good", model, stranger)

    *unstorable, (kind, message) = run_ranks(1, lambda: list(work()))[0]
    for refusal, text in unstorable:
        assert refusal is UnsupportedError and "optimizer.state[lm_head.weight]['projector'].helper" in text
    assert kind is MismatchError and "tests.support.optimizers:Projector" in message


def test_torchs_rarer_optimizers_resume_bit_for_bit(tmp_path):
    def build(make_optimizer, sparse, seed):
        torch.manual_seed(seed)
        model = nn.Embedding(9, 3, sparse=sparse)
        return model, make_optimizer(model.parameters(), lr=0.1)

    def run(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            model(torch.tensor([step, step + 1, 7, 7])).sin().sum().backward()
            optimizer.step()
        return model.weight.detach().clone()

    def with_momentum(params, lr):
        return torch.optim.SGD(params, lr, momentum=0.9)

    def work():
        cases = [(torch.optim.SparseAdam, True), (with_momentum, True), (torch.optim.NAdam, False)]
        for make_optimizer, sparse in cases:
            torch.set_default_dtype(torch.float32 if sparse else torch.float64)
            first, second = (build(make_optimizer, sparse, seed) for seed in (1, 2))
            run(*first, range(3))
            unified_ckpt.save(tmp_path, *first)
            unified_ckpt.load(tmp_path, *second)
            assert torch.equal(run(*second, range(3, 6)), run(*first, range(3, 6))), make_optimizer

    run_ranks(1, work)


def test_the_scalars_of_a_0d_parameter_are_not_moments(tmp_path):
    class Scaled(models.Odd):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(0.5))

    def work():
        for optimizer in (torch.optim.NAdam, torch.optim.ASGD):
            first, second = (make_engine(Layout(1, stage, optimizer=optimizer), Scaled, stage) for stage in (0, 2))
            train(first, range(2))
            first.save_unified(tmp_path)
            second.load_unified(tmp_path)
            assert train(second, range(2, 5)) == pytest.approx(train(first, range(2, 5)), abs=1e-5)

    run_ranks(1, work)


@pytest.mark.slow
def test_fused_adam_keeps_each_parameters_count_for_when_the_last_is_frozen(tmp_path):
    layout = Layout(1, 0, config={"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}})

    def work():
        first, second = (make_engine(layout, seed=seed) for seed in (1, 2))
        train(first, range(5))
        first.save_unified(tmp_path)
        second.load_unified(tmp_path)
        for engine in (first, second):
            engine.module.down.requires_grad_(False)
        assert train(second, range(5, 9)) == train(first, range(5, 9))

    run_ranks(1, work)


@pytest.mark.slow
def test_a_schedule_free_run_that_was_saved_in_eval_mode_moves_between_backends(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")

    def schedule_free(groups):
        # With several groups, it would count each step once for each of them under ZeRO-3.
        return schedulefree.AdamWScheduleFree([param for group in groups for param in group["params"]], lr=5e-2)

    def run(backend, steps, load=None):
        job = Job(backend, schedule_free, seed=2 if load else 1)
        optimizer = job.parts[1] if backend == "ddp" else job.parts[0].basic_optimizer
        if load:
            job.load(load)
        optimizer.train()
        losses = job.train(steps)
        optimizer.eval()
        job.save(tmp_path / f"{backend}-{steps.stop}")
        return losses

    def work():
        expected = run("ddp", range(6))[3:]
        for saved_on, backend in [("ddp", 2), (3, "ddp"), (2, 3)]:
            run(saved_on, range(3))
            assert run(backend, range(3, 6), tmp_path / f"{saved_on}-3") == pytest.approx(expected, abs=1e-5)

    run_ranks(2, work)


def test_paged_state_is_made_by_the_optimizer_that_pages_it(tmp_path):
    class Paged8bit(torch.optim.Optimizer):
        is_paged = True

        def get_state_buffer(self, param, dtype):
            buffer = torch.zeros_like(param, dtype=dtype)
            buffer.is_paged = True
            return buffer

    def work():
        model = nn.Linear(3, 3, bias=False)
        first, second = (Paged8bit(model.parameters(), {}) for _ in range(2))
        first.state[model.weight] = {"state1": torch.ones(3, 3, dtype=torch.uint8), "absmax1": torch.ones(2)}
        unified_ckpt.save(tmp_path, model, first)
        unified_ckpt.load(tmp_path, model, second)
        return {slot: (hasattr(value, "is_paged"), value.sum()) for slot, value in second.state[model.weight].items()}

    assert run_ranks(1, work) == [{"state1": (True, 9), "absmax1": (False, 2)}]


@pytest.mark.slow
def test_state_that_is_kept_in_the_groups_by_parameter_returns(tmp_path):
    losses = run_ranks(
        2, resume_exactly, tmp_path, [(backend, optimizers.InGroups) for backend in ("ddp", "fsdp2", 2, 3)]
    )
    on_one = run_ranks(1, resumed, tmp_path, "ddp", optimizers.InGroups)[0]
    assert on_one == pytest.approx(losses[0]["ddp", "InGroups"], abs=1e-4)
