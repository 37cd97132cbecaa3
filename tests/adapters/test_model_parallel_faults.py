"""What model parallelism can get wrong: undeclared splits, unequal replicas, other models, hidden state."""

import random

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.dualpipev import DualPipeVModule
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import unified_ckpt
from tests.support import split_models
from tests.support.engines import Layout
from tests.support.oracle import assert_same_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.split_jobs import Grid, Hand, Job
from tests.support.split_models import RULES, Mpu
from unified_ckpt import MismatchError, OptionError, Split, UnsupportedError, declare_splits

ON = {"unified_checkpoint": True}


def without(pattern):
    return Hand(layers=1, rules={key: rule for key, rule in RULES.items() if key != pattern})


def test_splits_that_cannot_be_worked_out_are_refused_at_start():
    def work():
        grid, one = Grid(tp=2, config=ON), Hand(layers=1)
        Job(grid, one)
        errors = [
            error_of(Job, grid, without("*.qkv.*")),
            error_of(
                Job, grid, one, prepare=lambda model: delattr(model.get_parameter("1.out.weight"), "partition_dim")
            ),
            error_of(Job, grid, one, prepare=lambda model: vars(model.get_parameter("1.gate_up.bias")).clear()),
            error_of(Job, grid, Hand(1, rules={"*.qkv.weight": Split(0, blocks=(16, 8)), **RULES})),
            error_of(Job, grid, Hand(1, rules={"*.embed.weight": Split(0, size=65), **RULES})),
        ]
        return errors

    first, second = run_ranks(2, work)
    assert first == second and {kind for kind, _ in first} == {UnsupportedError}
    unmarked, no_dim, bias, blocks, size = (message for _, message in first)
    assert "1.qkv.weight" in unmarked and "declare_splits(model, {" in unmarked
    assert '{"1.out.weight": unified_ckpt.Split(dim=...)}' in no_dim and "partition_dim" in no_dim
    assert '{"1.gate_up.bias": unified_ckpt.Split(dim=...)}' in bias
    assert "does not fit 1.qkv.weight" in blocks and "does not fit tied_modules.embed.weight" in size


@pytest.mark.parametrize(
    "fields",
    [
        {"dim": "0"},
        {"blocks": 3},
        {"dim": 0, "blocks": ()},
        {"dim": 0, "blocks": 0},
        {"dim": 0, "blocks": "qkv"},
        {"dim": 0, "size": 5.0},
        {"dim": 0, "size": 5, "blocks": 2},
        {"dim": 0, "only_rank": 0},
        {"only_rank": -1},
    ],
)
def test_a_bad_rule_is_refused(fields):
    with pytest.raises(OptionError, match="Bad Split"):
        Split(**fields)


def test_a_rule_that_matches_nothing_is_refused():
    with pytest.raises(OptionError, match=r"wieght .* matches none of weight, bias"):
        declare_splits(nn.Linear(2, 2), {"wieght": Split(0)})
    with pytest.raises(OptionError, match="expected a Split"):
        declare_splits(nn.Linear(2, 2), {"weight": 0})


def test_setups_that_hide_their_splits_are_refused(tmp_path):
    class Staged(Mpu):
        def get_pipeline_model_parallel_world_size(self):
            return 2

    def work():
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

        config = Layout(1, 0, config=ON).ds_config()
        staged = error_of(deepspeed.initialize, model=nn.Linear(2, 2), mpu=Staged(2), config=config)
        specs = [LayerSpec(nn.Linear, 2, 2) for _ in range(4)]
        dual = DualPipeVModule(specs, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
        config["gradient_accumulation_steps"] = 4
        optimizer = torch.optim.AdamW(dual.parameters())
        dual = error_of(deepspeed.initialize, model=dual, optimizer=optimizer, config=config)
        no_group = error_of(unified_ckpt.save, tmp_path, split_models.Stack(Mpu(2)))
        model = parallelize_module(nn.Linear(2, 2), init_device_mesh("cpu", (2,)), ColwiseParallel())
        _pre_dp_module_transform(model)
        return staged, dual, no_group, error_of(unified_ckpt.save, tmp_path, model)

    for (kind, message), cause in zip(
        run_ranks(2, work)[0], ["outside a PipelineModule", "DualPipeV", "group=", "DDP hides"]
    ):
        assert kind is UnsupportedError and cause in message
    assert not list(tmp_path.iterdir())


def test_autoep_before_enable_is_refused(tmp_path):
    def work():
        unified_ckpt.disable()
        job = Job(Grid(ep=1), split_models.mixtral)
        unified_ckpt.enable()
        return error_of(job.save, tmp_path)

    kind, message = run_ranks(1, work)[0]
    assert kind is UnsupportedError and "Call enable() before" in message


def test_an_autotp_layer_with_no_true_map_is_refused(tmp_path):
    def work():
        from deepspeed.module_inject.layers import Conv_LinearALlreduce

        deepspeed.init_distributed("gloo")
        # A square weight, so that no shape gives the transposition away.
        model = nn.Sequential(Conv_LinearALlreduce(nn.Linear(4, 4, bias=False), dist.group.WORLD, name="proj"))
        return error_of(deepspeed.initialize, model=model, mpu=Mpu(2), config=Layout(1, 0, config=ON).ds_config())

    kind, message = run_ranks(2, work)[0]
    assert kind is UnsupportedError and "0.weight" in message and "partition_config" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    "grid, name, change",
    [(Grid(0, tp=2), "1.norm.weight", 1e-6), (Grid(dp=2, pp=2), "tied_modules.embed.weight", 0.5)],
    ids=["drifted", "far-apart"],
)
def test_replicas_that_differ_are_reported_and_kept(tmp_path, grid, name, change):
    def save():
        job = Job(grid, Hand(), seed=1)
        job.train([0])
        if dist.get_rank() >= grid.world // 2:
            job.model.get_parameter(name).data[:50] += change
            if grid.stage:
                job.optimizer.refresh_fp32_params()
        with logged() as warnings:
            job.save(tmp_path)
        return warnings, job.train(range(2)), job.model.get_parameter(name).detach()[:53].clone()

    def resume(grid, **options):
        job = Job(grid, Hand(), seed=2)
        with logged() as warnings:
            job.load(tmp_path, **options)
        return warnings, job.train(range(2)), job.model.get_parameter(name).detach()[:53].clone()

    unbroken, resumed = run_ranks(grid.world, save), run_ranks(grid.world, resume, grid)
    for (warning,) in (unbroken[0][0], resumed[0][0]):
        assert f"copies of {name} differ" in warning
    for (_, losses, value), (_, expected_losses, expected) in zip(resumed, unbroken):
        assert losses == expected_losses and torch.equal(value, expected)
    if change > 0.1:
        kind, message = run_ranks(1, error_of, resume, Grid())[0]
        assert kind is MismatchError and name in message and "rank_state" in message
    (warning,) = run_ranks(1, resume, Grid(), strict=change < 0.1)[0][0]
    assert name in warning and "one of them" in warning


@pytest.mark.parametrize(
    "grid, saved, others",
    [
        (Grid(pp=2), Hand(3), [Hand(2), Hand(4)]),
        (Grid(dp=2, ep=2), Hand(1, experts=4), [Hand(1, experts=2), Hand(1, experts=6)]),
    ],
    ids=["layers", "experts"],
)
def test_another_count_is_refused_before_anything_changes(tmp_path, grid, saved, others):
    def work():
        Job(grid, saved).save(tmp_path)
        for model in others:
            job = Job(grid, model, seed=2)
            job.train([0])
            before = job.state()
            kind, message = error_of(job.load, tmp_path)
            assert issubclass(kind, MismatchError) and ("not in the model" in message or "not in the check" in message)
            assert_same_state(job.state(), before)
            job.train([1])

    run_ranks(2, work)


def test_padding_that_affects_the_loss_is_reported_and_zeroed(tmp_path):
    def work():
        split_models.Embed.masks_padding = False
        job = Job(Grid(), Hand(1))
        job.train([0])
        with logged() as warnings:
            job.save(tmp_path)
        job.load(tmp_path)
        return warnings, job.model.tied_modules["embed"].weight.detach().clone()

    (warning,), weight = run_ranks(1, work)[0]
    assert "padding of tied_modules.embed.weight" in warning
    assert len(weight) == 56 and weight[:53].all() and not weight[53:].any()


def seeded_pipeline(stages, seed):
    """Its tied layer has a bias that is not tied, and its dropout is seeded by the count of micro batches."""
    deepspeed.init_distributed("gloo")
    specs = [TiedLayerSpec("end", nn.Linear, 4, 4), LayerSpec(nn.Dropout), LayerSpec(nn.Linear, 4, 4)]
    model = PipelineModule(
        [*specs, specs[0]], stages, loss_fn=nn.MSELoss(), seed_layers=True, partition_method="uniform"
    )
    torch.manual_seed(seed)
    for param in model.parameters():
        nn.init.normal_(param)
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=Layout(1, 0, config=ON).ds_config())[0]


def test_a_pipeline_keeps_its_seeds_and_the_untied_parts_of_tied_layers(tmp_path):
    def steps(engine):
        return [engine.train_batch(iter([(torch.ones(12, 4), torch.zeros(12, 4))])).item() for _ in range(3)]

    def work(seed):
        engine = seeded_pipeline(2, seed)
        if seed == 1:
            steps(engine)
            engine.save_checkpoint(tmp_path)
        else:
            engine.load_checkpoint(tmp_path)
        return engine.module.tied_modules["end"].bias.detach().clone(), steps(engine)

    unbroken, resumed = run_ranks(2, work, 1), run_ranks(2, work, 2)
    assert resumed[0][1] == unbroken[0][1]
    weights = unified_ckpt.open(tmp_path).weights
    assert sorted(weights) == ["2.bias", "2.weight", "3.bias", "tied_modules.end.bias", "tied_modules.end.weight"]
    assert torch.equal(weights["tied_modules.end.bias"], unbroken[0][0]) and torch.equal(
        weights["3.bias"], unbroken[1][0]
    )
    kind, message = run_ranks(1, lambda: error_of(seeded_pipeline(1, 2).load_unified, tmp_path))[0]
    assert kind is MismatchError and "3.bias: in the checkpoint, tied to tied_modules.end.bias" in message


def test_tensor_parallel_ranks_draw_the_same_random_numbers(tmp_path):
    def draws():
        tracked = deepspeed.checkpointing.get_cuda_rng_tracker().get_states()
        return torch.rand(1).item(), random.random(), {name: state.tolist() for name, state in tracked.items()}

    def work(grid, make_model, load=True):
        job = Job(grid, make_model)
        if load:
            job.load(tmp_path)
            return draws()
        random.seed(dist.get_rank())
        deepspeed.checkpointing.get_cuda_rng_tracker().set_states({"layers": torch.tensor([dist.get_rank()])})
        job.save(tmp_path)
        return draws()

    unbroken = run_ranks(2, work, Grid(tp=2), split_models.llama, load=False)
    assert run_ranks(2, work, Grid(tp=2), split_models.llama) == unbroken
    for stage in (1, None):
        first, second, third, fourth = run_ranks(4, work, Grid(stage, dp=2, tp=2), split_models.llama)
        assert first == second and third == fourth and first[0] != third[0] and first[1] != third[1]


@pytest.mark.slow
def test_dtensors_in_any_placement_are_stored_whole(tmp_path):
    kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
    pairs = [(first, second) for first in kinds for second in kinds]
    wholes = [torch.arange(float(rows * 12)).view(rows, 12) for rows in (8, 7, 1)]
    cases = [(whole, pair) for whole in wholes for pair in pairs]

    def work():
        mesh = init_device_mesh("cpu", (2, 2))
        made = [distribute_tensor(whole, mesh, pair, src_data_rank=None) for whole, pair in cases]
        model = nn.ParameterList(tensor.clone() for tensor in made)
        unified_ckpt.save(tmp_path, model)
        for param in model:
            param.data.to_local().fill_(-1)
        unified_ckpt.load(tmp_path, model)
        assert all(torch.equal(param.to_local(), tensor.to_local()) for param, tensor in zip(model, made))

    run_ranks(4, work)
    weights = unified_ckpt.open(tmp_path).weights
    assert [case[1] for number, case in enumerate(cases) if not torch.equal(weights[str(number)], case[0])] == []
