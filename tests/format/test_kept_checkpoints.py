"""Checkpoints from each released format must always open. Never regenerate them: add a folder for a new version."""

import io
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import unified_ckpt
from tests.support import spec_reader, split_jobs
from tests.support.engines import Layout, resume_run
from tests.support.lossy import assert_rounded
from tests.support.oracle import assert_same_state
from tests.support.stock import opened_state
from tests.support.trainers import run_trainer

KEPT = Path(__file__).parents[1] / "kept" / "v1"
# Each folder's checkpoint, and the file with the true state of the job that saved it.
KINDS = {
    "engine": ("engine/global_step3", "engine"),  # ZeRO on three ranks
    "trainer": ("trainer/checkpoint-3", "trainer"),
    "model-parallel": ("model-parallel/global_step3", "model-parallel"),  # TP2 x PP2 with a padded, tied vocabulary
    **{f"amsgrad-{precision}": (f"amsgrad/{precision}", "amsgrad") for precision in ("bf16", "int8", "int4")},
    **{f"sgd-{precision}": (f"sgd/{precision}", "sgd") for precision in ("int8", "int4")},
}
OPTIMIZERS = {
    "amsgrad": partial(torch.optim.AdamW, lr=1e-2, amsgrad=True),
    "sgd": partial(torch.optim.SGD, lr=1e-2, momentum=0.9),
}
# The next three losses of the jobs that saved, had they gone on unbroken.
LOSSES = json.loads((KEPT / "losses.json").read_text())


def true_state(kind):
    return load_file(KEPT / f"{KINDS[kind][1]}.safetensors")


def by_the_spec(folder):
    """A checkpoint in the oracles' form."""
    tensors = spec_reader.read(folder)
    scalars = torch.load(io.BytesIO(tensors["state", "optimizer"].tobytes()), weights_only=True)["scalars"]
    tensors |= {(slot, name): float(x) for name, values in scalars.items() for slot, x in values.items()}
    return {
        f"{slot.removeprefix('optimizer.')}/{name}": torch.tensor(x)
        for (slot, name), x in tensors.items()
        if slot != "state"
    }


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_whole_and_a_reader_written_from_the_spec_gets_the_same(kind):
    folder, (family, _, precision) = KEPT / KINDS[kind][0], kind.partition("-")
    unified_ckpt.open(folder).verify()
    state = opened_state(folder)
    # The int4 ones have no masters.
    assert_rounded(state, true_state(kind), precision if family in OPTIMIZERS else "exact", precision != "int4")
    assert_same_state(by_the_spec(folder), state)


def test_every_encoding_is_kept():
    manifests = [json.loads(path.read_text()) for path in KEPT.rglob("unified_manifest.json")]
    kept = {encoding for manifest in manifests for encoding in manifest.get("lossy", {}).get("encoding", [])}
    assert kept == {None, "bf16", "signed8", "signed4", "root8", "root4", "adam8", "adam4"}


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("optimizer, dtype", [("amsgrad", torch.float32), ("sgd", torch.bfloat16)])
def test_the_spec_holds_for_new_entries_of_many_pages(tmp_path, optimizer, dtype, precision):
    torch.manual_seed(0)
    # One entry that ends with a full page for each record size, and one that does not.
    sizes = [64 * (16384 // record) * 2 for record in (34, 36, 66, 68, 70, 134)] + [100_001]
    model = torch.nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)
    stepper = OPTIMIZERS[optimizer](model.parameters())
    for param in model:
        param.grad = torch.randn_like(param)
    stepper.step()
    unified_ckpt.save(tmp_path, model, stepper, optimizer_precision=precision)
    assert_same_state(by_the_spec(tmp_path), opened_state(tmp_path))


def test_the_engines_resumes():
    assert_same_state(resume_run(Layout(2, 3, "bf16"), KEPT / "engine").state, true_state("engine"))


def test_trainers_resumes(tmp_path):
    resumed = run_trainer(3, tmp_path, "zero2", resume=str(KEPT / "trainer" / "checkpoint-3"))
    assert_same_state(resumed.states["start"], true_state("trainer"))
    expected = json.loads((KEPT / "trainer.json").read_text())
    assert [sorted(samples.elements()) for samples in resumed.samples.values()] == expected["samples"]
    assert list(resumed.rates.values()) == pytest.approx(expected["rates"])
    assert list(resumed.losses.values()) == pytest.approx(expected["losses"], abs=1e-4)


def test_the_model_parallel_one_resumes():
    resumed = split_jobs.resume_run(split_jobs.Grid(2, tp=2), split_jobs.Hand(layers=2), KEPT / "model-parallel")
    assert_same_state(resumed.state, true_state("model-parallel"))
    assert resumed.losses == pytest.approx(LOSSES["model-parallel"], abs=1e-3)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.partition("-")[0] in OPTIMIZERS])
def test_the_lossy_ones_resume(kind):
    folder, family = KEPT / KINDS[kind][0], KINDS[kind][1]
    resumed = resume_run(Layout(1, 3, "bf16", optimizer=OPTIMIZERS[family]), folder, used=False)
    assert_same_state(resumed.state, by_the_spec(folder), skip=["live/"])
    assert resumed.losses == pytest.approx(LOSSES[family], abs=0.05)
