"""Engine resumes that go wrong in other tools: weights, buffers and models that have changed."""

import deepspeed
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import unified_ckpt
from tests.support import models
from tests.support.engines import (
    OFFLOAD,
    Layout,
    assert_continues,
    make_engine,
    micro_step,
    resume_run,
    save_run,
    train,
)
from tests.support.memory import extra_memory
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.releases import require


class Noisy(nn.Module):
    """BatchNorm, dropout and extra state, all of which differ by rank."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(53, 5), nn.BatchNorm1d(5), nn.Linear(5, 53, bias=False)
        self.head.weight = self.embed.weight
        self.tokens = 0

    def get_extra_state(self):
        return {"tokens": self.tokens}

    def set_extra_state(self, state):
        self.tokens = state["tokens"]

    def forward(self, input_ids, labels):
        self.tokens += int(input_ids.sum())
        x = nn.functional.dropout(self.norm(self.embed(input_ids).flatten(0, 1)), 0.3)
        return {"loss": nn.functional.cross_entropy(self.head(x) * (1 + np.random.rand()), labels.flatten())}


def test_what_differs_by_rank_returns_to_its_rank_or_comes_from_the_first(tmp_path):
    def view(engine):
        model = engine.module
        assert model.head.weight is model.embed.weight and model.norm.num_batches_tracked.dtype == torch.int64
        return model.norm.running_mean.tolist(), int(model.norm.num_batches_tracked), model.tokens

    def saving():
        engine = make_engine(Layout(2, 3), Noisy, seed=1)
        torch.manual_seed(dist.get_rank())
        np.random.seed(dist.get_rank())
        train(engine, range(3))
        engine.save_unified(tmp_path, client_state={"rank": dist.get_rank()})
        return view(engine), train(engine, range(3, 6))

    def resuming(world):
        engine = make_engine(Layout(world, 3), Noisy, seed=2)
        with logged() as warnings:
            client_state = engine.load_unified(tmp_path)[1]
        return (
            view(engine),
            train(engine, range(3, 6)),
            client_state,
            warnings,
            (torch.rand(1).item(), np.random.rand()),
        )

    saved = run_ranks(2, saving)
    assert saved[0][0] != saved[1][0]
    for rank, (seen, losses, client_state, warnings, _) in enumerate(run_ranks(2, resuming, 2)):
        assert (seen, losses) == saved[rank] and client_state == {"rank": rank} and not warnings
    moved = run_ranks(3, resuming, 3)
    assert all((seen, client_state) == (saved[0][0], {"rank": 0}) for seen, _, client_state, *_ in moved)
    assert "client_state" in moved[0][3][0] and "norm.running_mean" in moved[0][3][0]
    assert len({draw for *_, draws in moved for draw in draws}) == 6


class Graph(nn.Module):
    """Its edges, and their number, depend on the seed."""

    def __init__(self, layout=torch.sparse_coo, nodes=53):
        super().__init__()
        self.embed, self.head = nn.Embedding(nodes, 5), nn.Linear(5, 53)
        self.register_buffer("edges", (torch.randn(nodes, nodes) - 1).relu().to_sparse(layout=layout))

    def forward(self, input_ids, labels):
        x = self.edges.to_dense()[input_ids] @ self.embed(torch.arange(53))
        return {"loss": nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


def test_a_sparse_buffer_returns_on_another_rank_count(tmp_path):
    def saving():
        engine = make_engine(Layout(2, 2), Graph, seed=1)
        train(engine, range(3))
        engine.save_unified(tmp_path)
        return engine.module.edges.to_dense(), train(engine, range(3, 6))

    def resuming():
        engine = make_engine(Layout(3, 3), Graph, seed=2)
        engine.load_unified(tmp_path)
        return engine.module.edges.to_dense(), train(engine, range(3, 6))

    edges, losses = run_ranks(2, saving)[0]
    for restored, resumed in run_ranks(3, resuming):
        assert torch.equal(restored, edges) and resumed == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_buffer_is_filled_in_place_or_refused_by_name(tmp_path, layout):
    saved, model = Graph(layout), Graph(layout)
    edges = model.edges
    unified_ckpt.save(tmp_path / "graph", saved)
    unified_ckpt.load(tmp_path / "graph", model)
    assert model.edges is edges and torch.equal(edges.to_dense(), saved.edges.to_dense())

    model.edges = Graph(layout, nodes=9).edges
    with pytest.raises(unified_ckpt.MismatchError, match=r"edges: saved \(53, 53\).*model has \(9, 9\)"):
        unified_ckpt.load(tmp_path / "graph", model)
    del saved.edges
    unified_ckpt.save(tmp_path / "none", saved)
    with pytest.raises(unified_ckpt.MismatchError, match="edges: this sparse buffer is not in the checkpoint"):
        unified_ckpt.load(tmp_path / "none", model)
    with pytest.raises(unified_ckpt.MismatchError, match="edges: in the checkpoint, not in the model"):
        unified_ckpt.load(tmp_path / "graph", saved)


def with_buffers(**buffers):
    model = nn.Linear(2, 2)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


def test_tied_sparse_buffers_load_under_each_name_unless_they_were_saved_apart(tmp_path):
    one, other, empty = (values.to_sparse() for values in (torch.eye(3), torch.ones(3, 3), torch.zeros(3, 3)))
    unified_ckpt.save(tmp_path / "tied", with_buffers(a=one, b=one))
    unified_ckpt.save(tmp_path / "apart", with_buffers(a=one, b=other))
    for model in with_buffers(a=empty.clone(), b=empty.clone()), with_buffers(a=empty, b=empty):
        unified_ckpt.load(tmp_path / "tied", model)
        assert torch.equal(model.a.to_dense(), torch.eye(3)) and torch.equal(model.b.to_dense(), torch.eye(3))
    with pytest.raises(unified_ckpt.MismatchError, match="b: tied to a in the model, but saved with other values"):
        unified_ckpt.load(tmp_path / "apart", model)


@pytest.mark.parametrize(
    ("saved", "live", "cause"),
    [
        (lambda x: x.to_sparse(1), lambda x: x.to_sparse(), "with 1 dense dimensions"),
        (lambda x: x.to_sparse_bsr((2, 2)), lambda x: x.to_sparse_bsr((4, 1)), r"of \(2, 2\).*of \(4, 1\)"),
    ],
)
def test_a_sparse_buffer_that_is_cut_another_way_is_refused(tmp_path, saved, live, cause):
    unified_ckpt.save(tmp_path, with_buffers(edges=saved(torch.eye(4))))
    with pytest.raises(unified_ckpt.MismatchError, match=cause):
        unified_ckpt.load(tmp_path, with_buffers(edges=live(torch.ones(4, 4))))
    model = with_buffers(edges=saved(torch.ones(4, 4)))
    unified_ckpt.load(tmp_path, model)
    assert torch.equal(model.edges.to_dense(), torch.eye(4))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("only", [{"load_module_only": True}, {"load_optimizer_states": False}])
def test_a_weights_only_load_sets_the_masters(tmp_path, stage, only):
    saved = save_run(Layout(1, 2, "bf16"), tmp_path)

    def work():
        engine = make_engine(Layout(2, stage, "bf16"), seed=2)
        engine.load_unified(tmp_path, **only)
        for group in engine.optimizer.param_groups:
            group["lr"] = 0.0
        train(engine, [0])
        return engine_state(engine), engine.global_steps

    state, steps = run_ranks(2, work)[0]
    assert_same_state(state, saved.state, skip=["exp_avg", "step"])
    assert steps == (1 if "load_module_only" in only else 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved, resumed", [(Layout(2, 2, "bf16"), Layout(3, 3, "bf16")), (Layout(2, 3, "bf16"), Layout(3, 1, "bf16"))]
)
def test_a_weight_edited_in_place_is_kept_beside_its_master(tmp_path, saved, resumed):
    def saving():
        engine = make_engine(saved, seed=1)
        train(engine, range(3))
        with torch.no_grad(), deepspeed.zero.GatheredParameters([engine.up.weight], modifier_rank=0):
            engine.up.weight[0].zero_()
        engine.save_unified(tmp_path)
        return engine_state(engine)

    state = run_ranks(2, saving)[0]
    assert not state["live/up.weight"][0].any() and state["weight/up.weight"][0].all()
    assert_same_state(resume_run(resumed, tmp_path).state, state)


def test_adam_costs_twelve_bytes_a_parameter_and_replicas_are_spread(tmp_path):
    def wide():
        return models.llama(hidden_size=128, intermediate_size=200, num_hidden_layers=3)

    count = sum(param.numel() for param in wide().parameters())
    save_run(Layout(3, 0, "bf16"), tmp_path, wide, steps=1)
    sizes = [file.stat().st_size for file in tmp_path.glob("*/*/*.safetensors")]
    assert 12 * count < sum(sizes) < 12.2 * count and max(sizes) < 1.1 * min(sizes)


def test_frozen_weights_can_be_left_out(tmp_path):
    def lora():
        return models.lora(base_seed=5)

    unbroken = save_run(Layout(2, 3), tmp_path, lora, save={"exclude_frozen_parameters": True})
    assert all(".lora_" in name for name in unified_ckpt.open(tmp_path).weights)
    assert_continues(resume_run(Layout(3, 2), tmp_path, lora), unbroken, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage, precision, wrapper",
    [(0, "fp32", "NoneType"), (0, "bf16", "BF16_Optimizer"), (3, "bf16", "DeepSpeedZeRoOffload")],
)
def test_an_engine_with_no_optimizer(tmp_path, stage, precision, wrapper):
    saved = save_run(Layout(2, 2, "bf16"), tmp_path / "trained")

    def work():
        engine = make_engine(Layout(3, stage, precision, optimizer=None, wrapper=wrapper), seed=2)
        with torch.no_grad():
            engine(**models.batch(0))
            engine.load_unified(tmp_path / "trained")
            loss = engine(**models.batch(3))["loss"].item()
        engine.save_unified(tmp_path / "weights")
        return loss

    assert run_ranks(3, work)[0] == pytest.approx(saved.losses[0], abs=1e-2)
    weights = unified_ckpt.open(tmp_path / "weights").weights
    assert torch.equal(
        weights["up.weight"], saved.state["weight/up.weight" if precision == "fp32" else "live/up.weight"]
    )
    kind, message = run_ranks(1, lambda: error_of(make_engine(Layout(1, 2)).load_unified, tmp_path / "weights"))[0]
    assert kind is unified_ckpt.MismatchError and "no optimizer state" in message


def test_a_model_that_does_not_fit_is_refused_whole_and_untouched(tmp_path):
    saved = save_run(Layout(2, 2), tmp_path)

    def grown():
        model = models.Odd(vocabulary=60)
        model.extra = nn.Linear(2, 2)
        del model.shift
        model.shift = torch.zeros(7)
        return model

    def work():
        engine = make_engine(Layout(3, 3), grown, seed=2)
        before = engine_state(engine)
        refusal = error_of(engine.load_unified, tmp_path)
        assert_same_state(engine_state(engine), before)
        engine.load_unified(tmp_path, strict=False)
        after = engine_state(engine)
        assert torch.equal(after["weight/embed.weight"], before["weight/embed.weight"])
        assert torch.equal(after["exp_avg/up.weight"], saved.state["exp_avg/up.weight"])
        assert not after["exp_avg/embed.weight"].any()
        return refusal

    for kind, message in run_ranks(3, work):
        assert kind is unified_ckpt.ShapeMismatchError
        assert "embed.weight: saved (53, 7), model has (60, 7)" in message
        assert "extra.weight: in the model, not" in message and "shift: in the checkpoint, not" in message


def test_ulysses_resumes_without_sequence_parallelism_and_back(tmp_path):
    require("Ulysses for Transformers models", deepspeed="0.18.9")
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    def ulysses(stage, seed):
        deepspeed.init_distributed()
        model = models.build(models.llama, seed)
        mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=1, seq_length=6)
        layout = Layout(2, stage, config={"sequence_parallel_size": 2, "train_micro_batch_size_per_gpu": 1})
        engine = make_engine(layout, lambda: model, mpu=mpu)
        assert engine.sequence_parallel_size == 2
        return engine

    def step(engine, number):
        half = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
        ids = models.batch(number)["input_ids"][:1, half]
        return micro_step(engine, {"input_ids": ids, "labels": ids, "position_ids": torch.arange(6)[None, half]}).item()

    def saving():
        engine = ulysses(3, seed=1)
        step(engine, 0)
        engine.save_unified(tmp_path / "a")
        return engine_state(engine), [step(engine, n) for n in (1, 2)]

    def plain():
        engine = make_engine(Layout(3, 2), models.llama, seed=2)
        engine.load_unified(tmp_path / "a")
        engine.save_unified(tmp_path / "b")
        return engine_state(engine)

    def back():
        engine = ulysses(3, seed=3)
        engine.load_unified(tmp_path / "b")
        return [step(engine, n) for n in (1, 2)]

    state, losses = run_ranks(2, saving)[0]
    assert_same_state(run_ranks(3, plain)[0], state)
    assert run_ranks(2, back)[0] == losses


@pytest.mark.slow
def test_a_resume_under_cpu_offload_needs_only_the_staging_buffers(tmp_path):
    def large():
        return models.llama(hidden_size=1024, intermediate_size=7001)

    def work(stage, saving):
        engine = make_engine(Layout(2, stage, zero=OFFLOAD | {"reduce_bucket_size": 10**7}), large, seed=stage)
        train(engine, [0])
        return extra_memory(engine.save_unified if saving else engine.load_unified, tmp_path)

    # Each rank has 150 MiB of masters and moments.
    assert max(run_ranks(2, work, 3, True) + run_ranks(2, work, 2, False)) < 64
