"""What the lossy encodings do to values, in one process."""

import copy
import json
import random
from functools import partial

import pytest
import torch
from torch import nn

import unified_ckpt
from tests.format.test_hostile_files import is_accepted, mutated, read_manifest, write_signed
from tests.support import models, spec_reader
from tests.support.lossy import BOUNDS, assert_rounded, update
from tests.support.memory import extra_memory
from tests.support.oracle import assert_same_state, torch_state
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.stock import command, flip, opened_state, report
from unified_ckpt import CorruptCheckpointError, OptionError
from unified_ckpt.fragment import Fragment, Key
from unified_ckpt.geometry import Box
from unified_ckpt.manager.search import open_source

PRECISIONS = list(BOUNDS)


def trained(make_optimizer=torch.optim.AdamW, seed=1, dtype=torch.float32):
    model = models.build(models.Odd, seed).to(dtype)
    optimizer = make_optimizer(model.parameters(), lr=1e-2)
    for step in range(3):
        optimizer.zero_grad()
        model(**models.batch(step))["loss"].backward()
        optimizer.step()
    return model, optimizer


def holding(first, second):
    """A job of one parameter with these moments."""
    model = nn.ParameterDict({"w": torch.zeros_like(first)})
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state[model.w] = {"step": torch.tensor(5.0), "exp_avg": first, "exp_avg_sq": second}
    return model, optimizer


def sparse_gradient(generator, shape):
    """Every third row is hot. The others are hit once in 50 steps, a hundred times more weakly, or never."""
    rows = torch.arange(shape[0])[:, None]
    hit = (torch.rand(shape[0], 1, generator=generator) < 0.02) & (rows % 12 != 1)
    return torch.randn(shape, generator=generator) * torch.where(rows % 3 == 0, 1.0, hit * 1e-2)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rarely_updated_rows_beside_hot_ones_keep_their_updates(tmp_path, precision):
    # Rows of 8 put hot, cold and untouched ones into every block.
    model, generator = nn.Embedding(3000, 8), torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    for _ in range(150):
        model.weight.grad = sparse_gradient(generator, model.weight.shape)
        optimizer.step()
    unified_ckpt.save(tmp_path, model, optimizer, optimizer_precision=precision)
    other = nn.Embedding(3000, 8)
    resumed = torch.optim.Adam(other.parameters())
    unified_ckpt.load(tmp_path, other, resumed)
    got, true = torch_state(other, resumed), torch_state(model, optimizer)
    assert_rounded(got, true, precision)
    cold = torch.arange(3000) % 3 != 0
    for rows in (cold, ~cold):
        ours, theirs = update(got, "weight")[rows], update(true, "weight")[rows]
        assert (ours * theirs).sum() / theirs.square().sum() == pytest.approx(1, abs=0.04)

    start, largest = model.weight.detach().clone(), [0, 0]
    for _ in range(20):
        gradient = sparse_gradient(generator, start.shape)
        for number, (weight, stepper) in enumerate([(model.weight, optimizer), (other.weight, resumed)]):
            before, weight.grad = weight.detach().clone(), gradient
            stepper.step()
            largest[number] = max(largest[number], (weight - before).abs().max().item())
    assert largest[1] <= largest[0] * 1.1
    assert (other.weight - model.weight)[cold].norm() <= 0.35 * (model.weight - start)[cold].norm()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_second_moments_of_any_size_in_one_block_never_shrink_far(tmp_path, precision):
    generator = torch.Generator().manual_seed(1)
    second = 2.0 ** (torch.rand(500, 64, generator=generator) * 208 - 149)
    second[:100] *= torch.rand(100, 64, generator=generator) < 0.5
    second[100:200] = 2.0 ** (torch.rand(100, 1, generator=generator) * 200 - 149) * (torch.arange(64) + 1)
    second[200] = 0
    first = second.sqrt() * torch.randn(500, 64, generator=generator)
    unified_ckpt.save(tmp_path, *holding(first, second), optimizer_precision=precision)
    state = unified_ckpt.open(tmp_path).optimizer_state["w"]
    assert unified_ckpt.open(tmp_path).lossy["optimizer_precision"] == precision
    assert torch.equal(state["exp_avg_sq"] > 0, second > 0)
    assert (state["exp_avg_sq"].double() >= second.double() * BOUNDS[precision][1]).all()
    assert (
        state["exp_avg"].abs() <= 1.01 * (first / second.sqrt()).nan_to_num().abs().max() * state["exp_avg_sq"].sqrt()
    ).all()


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_first_moment_over_a_second_of_zero_is_dropped(tmp_path, precision):
    first, second = torch.ones(64), torch.ones(64)
    second[::2] = 0
    unified_ckpt.save(tmp_path, *holding(first, second), optimizer_precision=precision)
    assert unified_ckpt.open(tmp_path).optimizer_state["w"]["exp_avg"] == pytest.approx(second, abs=0.005)


def test_adams_moments_are_a_pair_whatever_its_groups_hold(tmp_path):
    job, other = trained(), trained(seed=2)
    for _, optimizer in (job, other):
        del optimizer.param_groups[0]["eps"]  # as in the groups that DeepSpeed's Muon has beside Adam's
    unified_ckpt.save(tmp_path, *job, optimizer_precision="int4")
    unified_ckpt.load(tmp_path, *other)
    assert_rounded(torch_state(*other), torch_state(*job), "int4")


KNOWN = {
    "amsgrad": partial(torch.optim.Adam, amsgrad=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "rmsprop": partial(torch.optim.RMSprop, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "nadam": torch.optim.NAdam,
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", KNOWN)
def test_other_known_optimizers_are_rounded(tmp_path, kind, precision):
    job, other = trained(KNOWN[kind]), trained(KNOWN[kind], seed=2)
    with logged() as warnings:
        unified_ckpt.save(tmp_path, *job, optimizer_precision=precision)
    assert not warnings
    unified_ckpt.load(tmp_path, *other)
    assert_rounded(torch_state(*other), torch_state(*job), precision)


class Homemade(torch.optim.Optimizer):
    """Its state has Adam's names and another meaning."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param] = {"exp_avg": param.detach().clone(), "exp_avg_sq": param.grad.square()}


UNKNOWN = {
    "homemade": partial(trained, Homemade),
    "centered": partial(trained, partial(torch.optim.RMSprop, centered=True)),
    "adafactor": partial(trained, torch.optim.Adafactor),
    "float64": partial(trained, dtype=torch.float64),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_unknown_state_is_stored_exactly_with_a_note(tmp_path, kind):
    job = UNKNOWN[kind]()
    with logged() as warnings:
        unified_ckpt.save(tmp_path, *job, optimizer_precision="int4")
    assert len(warnings) == 1 and "stored exactly" in warnings[0] and type(job[1]).__name__ in warnings[0]
    assert_same_state(opened_state(tmp_path), torch_state(*job), skip=["live/"])
    assert not unified_ckpt.open(tmp_path).lossy


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "slot, value",
    [("exp_avg", "nan"), ("exp_avg", "-inf"), ("exp_avg_sq", "inf"), ("exp_avg_sq", "3.4e38"), ("exp_avg_sq", "-1")],
)
def test_values_that_no_encoding_holds_are_stored_exactly_with_a_note(tmp_path, precision, slot, value):
    model, optimizer = trained()
    optimizer.state[model.up.weight][slot][3, 2] = float(value)
    unified_ckpt.save(tmp_path / "exact", model, optimizer)
    with logged() as warnings:
        unified_ckpt.save(tmp_path / "saved", model, optimizer, optimizer_precision=precision)
        command("convert", tmp_path / "exact", tmp_path / "converted", "--optimizer-precision", precision)
    assert len(warnings) == 2 and all("of up.weight is stored exactly" in text for text in warnings)
    for name in ("saved", "converted"):
        differing = report("diff", tmp_path / "exact", tmp_path / name, code=1)["tensors"]
        assert "optimizer.exp_avg/down.weight" in differing and not any("up.weight" in key for key in differing)


def test_what_is_already_that_small_is_not_called_lossy(tmp_path):
    for name, job, precision in [("fp32", trained(), "exact"), ("bf16", trained(dtype=torch.bfloat16), "bf16")]:
        with logged() as warnings:
            unified_ckpt.save(tmp_path / name, *job, save_master_weights=False, optimizer_precision=precision)
            unified_ckpt.load(tmp_path / name, *copy.deepcopy(job))
        assert not warnings and "lossy" not in json.loads((tmp_path / name / "unified_manifest.json").read_text())
        assert_same_state(opened_state(tmp_path / name), torch_state(*job), skip=["live/"])


def test_state_in_bfloat16_comes_back_in_bfloat16(tmp_path):
    job, other = trained(dtype=torch.bfloat16), trained(seed=2, dtype=torch.bfloat16)
    unified_ckpt.save(tmp_path, *job, optimizer_precision="int4")
    unified_ckpt.load(tmp_path, *other)
    assert_rounded(torch_state(*other), torch_state(*job), "int4")
    assert unified_ckpt.open(tmp_path).optimizer_state["up.weight"]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize("precision", PRECISIONS)
def test_saving_a_resumed_job_again_and_again_does_not_wear_it_down(tmp_path, precision):
    job = trained()
    true = torch_state(*job)
    for _ in range(8):
        unified_ckpt.save(tmp_path, *job, optimizer_precision=precision)
        unified_ckpt.load(tmp_path, *job)
    assert_rounded(torch_state(*job), true, precision)
    unified_ckpt.save(tmp_path, *job)
    assert not unified_ckpt.open(tmp_path).lossy


@pytest.mark.parametrize("precision", ["int8", *(pytest.param(p, marks=pytest.mark.slow) for p in ("bf16", "int4"))])
def test_a_strided_tensor_of_many_chunks_is_encoded_alike_by_every_path(tmp_path, precision):
    generator, size = torch.Generator().manual_seed(2), {"bf16": 2101, "int8": 2101, "int4": 4101}[precision]
    first, second = torch.randn(2003, size, generator=generator).T, torch.rand(size, 2003, generator=generator) + 0.1
    job = holding(first, second)
    unified_ckpt.save(tmp_path / "blocking", *job, optimizer_precision=precision)
    unified_ckpt.save(tmp_path / "background", *job, optimizer_precision=precision, async_save=True).wait()
    unified_ckpt.save(tmp_path / "exact", *job)
    command("convert", tmp_path / "exact", tmp_path / "converted", "--optimizer-precision", precision)
    assert_rounded(opened_state(tmp_path / "blocking"), torch_state(*job), precision)
    for name in ("background", "converted"):
        command("diff", tmp_path / "blocking", tmp_path / name)


def test_the_memory_of_a_save_and_a_load_does_not_grow_with_the_model(tmp_path):
    def work():
        job = holding(torch.full((6000, 6000), 0.5), torch.ones(6000, 6000))  # 137 MiB each
        save = partial(unified_ckpt.save, optimizer_precision="int8")
        return extra_memory(save, tmp_path, *job), extra_memory(unified_ckpt.load, tmp_path, *job)

    assert max(run_ranks(1, work)[0]) < 100


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_flipped_bit_in_an_encoded_box_is_refused(tmp_path, precision):
    job = holding(torch.randn(300, 300), torch.rand(300, 300))
    unified_ckpt.save(tmp_path, *job, optimizer_precision=precision)
    (file,) = tmp_path.glob("*/rank-*")
    data = file.read_bytes()
    size = int.from_bytes(data[:8], "little")
    flip(
        file,
        (8 + size + json.loads(data[8:][:size])["optimizer.exp_avg/w[0:300,0:300]"]["data_offsets"][1] - 9) / len(data),
    )
    command("verify", tmp_path, code=4)
    kind, message = error_of(unified_ckpt.load, tmp_path, *job)
    assert kind is CorruptCheckpointError and file.name in message


@pytest.mark.parametrize("value", ["int2", "fp8", "", None, 8, True])
def test_an_unknown_precision_is_refused_with_the_known_ones(tmp_path, value):
    kind, message = error_of(unified_ckpt.save, tmp_path / "a", nn.Linear(1, 1), optimizer_precision=value)
    assert kind is OptionError and "'exact', 'bf16', 'int8' or 'int4'" in message and not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_any_box_of_an_encoded_tensor_is_that_part_of_the_whole(tmp_path, precision):
    torch.manual_seed(3)
    shape, chance = (7, 131, 173), random.Random(0)
    unified_ckpt.save(tmp_path, *holding(torch.randn(shape), torch.rand(shape)), optimizer_precision=precision)
    source, whole = open_source(tmp_path), spec_reader.read(tmp_path)
    for _ in range(30):
        fragments = []
        for slot in chance.choices(["optimizer.exp_avg", "optimizer.exp_avg_sq"], k=2):
            start = tuple(chance.randrange(n) for n in shape)
            box = Box(start, tuple(chance.randint(1, min(n - a, chance.choice([2, n]))) for a, n in zip(start, shape)))
            fragments.append(Fragment(Key("w", slot), box, torch.empty(box.size)))
        source.fill(fragments)
        for fragment in fragments:
            expected = whole[fragment.key.slot, "w"][fragment.box.slices(Box.whole(shape))]
            assert torch.equal(fragment.data, torch.from_numpy(expected))


def test_a_manifest_with_other_encodings_is_refused_or_reads_the_same(tmp_path):
    unified_ckpt.save(tmp_path, *trained(KNOWN["amsgrad"]), optimizer_precision="int8")
    manifest, state, outcomes = read_manifest(tmp_path), opened_state(tmp_path), []
    for seed in range(100):
        chance = random.Random(seed)
        lossy = copy.deepcopy(manifest["lossy"]) if seed % 2 else mutated(manifest["lossy"], chance)
        if seed % 2:
            others = [None, "bf16", "signed8", "root8", "root4", "adam8", "adam4", "adam2"]
            lossy["encoding"][chance.randrange(len(lossy["encoding"]))] = chance.choice(others)
        write_signed(tmp_path, manifest | {"lossy": lossy})
        outcomes.append(is_accepted(tmp_path, state))
    assert 0 < sum(outcomes) < 40
    write_signed(tmp_path, {key: value for key, value in manifest.items() if key != "lossy"})
    assert not is_accepted(tmp_path, state)
