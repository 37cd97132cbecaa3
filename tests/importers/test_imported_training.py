"""Training on from Megatron-DeepSpeed's and InternLM's checkpoints, and converting large ones."""

import argparse
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BloomConfig, BloomForCausalLM

import unified_ckpt
from tests.support import bloom_pipeline as pipeline
from tests.support.faults import names_in
from tests.support.imported import BLOOM, INTERNLM, as_bloom, as_llama, expected, renamed, unpadded
from tests.support.ranks import logged, run_ranks
from tests.support.split_models import cross_entropy
from tests.support.stock import command
from tests.support.trainers import assert_same_run, run_trainer
from tests.support.writers import EMBEDDING, SLOTS, bloom_shapes, random_model, write_megatron

slow = partial(pytest.param, marks=pytest.mark.slow)


class Tokens(torch.utils.data.Dataset):
    """Within both samples' vocabularies."""

    def __len__(self):
        return 36

    def __getitem__(self, number):
        ids = torch.randint(40, (6,), generator=torch.Generator().manual_seed(number))
        ids[:2] = torch.tensor([0, number])
        return {"input_ids": ids, "labels": ids}


def converted(sample, folder):
    command("convert", sample, folder, "--names", "transformers")
    # Dropout would tie the losses to the rank count.
    config = AutoConfig.from_pretrained(folder, hidden_dropout=0.0, attention_dropout=0.0)
    make = partial(AutoModelForCausalLM.from_config, config, dtype=torch.float32)
    return {"make_model": make, "data": Tokens(), "per_device_train_batch_size": 2}


@pytest.mark.parametrize(
    "sample, backend",
    [(BLOOM, "zero2"), slow(INTERNLM, "zero3"), slow(BLOOM, "ddp"), slow(INTERNLM, "fsdp2")],
    ids=lambda value: value if isinstance(value, str) else value.parent.name,
)
def test_a_converted_sample_continues_in_trainer_on_three_ranks(sample, backend, tmp_path):
    settings = converted(sample, tmp_path / "converted") | {"max_steps": 8, "save_steps": 5}
    run = run_trainer(3, tmp_path / "run", backend, resume=str(tmp_path / "converted"), **settings)
    model, adam_step = (expected(BLOOM), 4) if sample == BLOOM else (renamed(expected(INTERNLM), as_llama), 3)
    for name in model["master"]:
        for slot in SLOTS:
            assert torch.equal(run.states["start"][f"{slot.replace('master', 'weight')}/{name}"], model[slot][name])
        assert [run.states[when][f"step/{name}"] for when in ("start", "end")] == [adam_step, adam_step + 5]
    assert run.rates == pytest.approx({step: 3e-3 * (9 - step) / 8 for step in range(4, 9)})
    assert sorted(sum((run.samples[step] for step in (5, 6)), run.samples[4]).elements()) == list(range(36))
    (warning,) = (warning for warning in run.warnings if "keeps its saved settings" not in warning)
    assert "Going on from step 3" in warning
    assert sorted(names_in(tmp_path / "run")) == ["checkpoint-5", "checkpoint-8"]
    # From here on it is a run like any other.
    again = run_trainer(2, tmp_path / "again", "ddp", resume=str(tmp_path / "run" / "checkpoint-5"), **settings)
    assert_same_run(again, run, after=5)


def test_epochs_count_from_the_conversion_and_a_fresh_optimizer_is_announced(tmp_path):
    shutil.copytree(BLOOM, tmp_path / "weights", ignore=shutil.ignore_patterns("bf16_zero*"))
    settings = converted(tmp_path / "weights", tmp_path / "converted") | {"gradient_accumulation_steps": 6}
    run = run_trainer(1, tmp_path / "run", resume=str(tmp_path / "converted"), **settings)
    assert run.rates == pytest.approx({step: 3e-3 * (10 - step) / 9 for step in range(4, 10)})
    assert run.seen() == dict.fromkeys(range(36), 2) and "optimizer starts fresh" in run.warnings[0]
    for name, master in expected(BLOOM)["master"].items():
        assert torch.equal(run.states["start"][f"weight/{name}"], master.bfloat16().float())
        assert f"exp_avg/{name}" not in run.states["start"] and run.states["end"][f"step/{name}"] == 6


@pytest.mark.slow
def test_deepspeeds_own_optimizer_and_schedule_continue_too(tmp_path):
    warmup = {"warmup_min_lr": 0, "warmup_max_lr": 3e-3, "warmup_num_steps": 10, "warmup_type": "linear"}
    config = {"optimizer": {"type": "AdamW", "params": {}}, "scheduler": {"type": "WarmupLR", "params": warmup}}
    settings = converted(INTERNLM, tmp_path / "converted") | {"max_steps": 5, "warmup_steps": 10, "ds_extra": config}
    run = run_trainer(2, tmp_path / "run", "zero2", resume=str(tmp_path / "converted"), **settings)
    fresh = run_trainer(2, tmp_path / "fresh", "zero2", **settings)
    assert run.rates == {step: fresh.rates[step] for step in (4, 5)}
    for name, moment in as_llama(expected(INTERNLM)["exp_avg"]).items():
        assert torch.equal(run.states["start"][f"exp_avg/{name}"], moment) and run.states["end"][f"step/{name}"] == 5


def test_trainer_says_how_to_convert_the_original_files(tmp_path):
    with pytest.raises(AssertionError, match=r"MismatchError: .* --names transformers"):
        run_trainer(1, tmp_path, resume=str(BLOOM))


def plain_losses(model, layers, step=None):
    """Three steps of Transformers' BLOOM in one process. With `step`, from the model's moments."""
    model = renamed(unpadded(model), as_bloom)
    bloom = BloomForCausalLM(BloomConfig(vocab_size=19, hidden_size=12, n_layer=layers, n_head=6))
    optimizer, losses = pipeline.optimizer_for(bloom), []
    for name, param in bloom.named_parameters():
        param.data = model["master"][name].clone()
        if step:
            optimizer.state[param] = {s: model[s][name].clone() for s in SLOTS[1:]} | {"step": torch.tensor(1.0 * step)}
    for ids in map(pipeline.batch, range(3)):
        losses.append(cross_entropy(bloom(ids).logits, ids))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return pytest.approx([loss.item() for loss in losses], abs=1e-4)


def trainable(layers):
    """With norm weights near 1, and masters that bf16 holds exactly."""
    model = random_model(bloom_shapes(layers))
    is_norm = {name: name.endswith("weight") and value.ndim == 1 for name, value in model["master"].items()}
    return model | {"master": {n: (v + is_norm[n]).bfloat16().float() for n, v in model["master"].items()}}


def resumed(path, layers, tp, pp, rows=24, universal=False):
    def work():
        engine = pipeline.make_engine(layers, tp, pp, rows, checkpoint={"load_universal": universal})
        if universal:
            unified_ckpt.disable()
        with logged() as warnings:
            client_state = (engine.load_checkpoint if universal else engine.load_unified)(str(path))[1]
        return engine.global_steps, pipeline.train(engine), client_state, warnings

    return run_ranks(tp * pp, work)[0]


@pytest.mark.slow
@pytest.mark.parametrize("to, keep", [("unified", "weights"), ("universal", "layers")])
def test_72_stages_of_weights_convert_and_train_at_another_tp_and_pp(to, keep, tmp_path):
    model = trainable(70)
    folder = write_megatron(tmp_path / "bloomz", model, tp=1, pp=72, keep=keep)
    said = command("convert", folder, tmp_path / "new" / "start", "--to", to, "--fact", "vocab_size=19")
    assert "optimizer starts fresh" in said
    step, losses, _, warnings = resumed(tmp_path / "new", 70, tp=2, pp=3, universal=to == "universal")
    assert losses == plain_losses(model, 70) and step == (7 if keep == "weights" else 0)
    assert to == "universal" or "optimizer starts fresh" in warnings[0]


@pytest.mark.parametrize("to", [None, slow("universal")])
def test_a_pipeline_goes_on_with_the_moments_at_another_tp_and_pp(to, tmp_path):
    model = trainable(3)
    path = write_megatron(tmp_path / "run", model, tp=3, pp=3, dp=2)
    if to:
        command("convert", path, (path := tmp_path / "new") / "global_step7", "--to", to)
    step, losses, client_state, _ = resumed(path, 3, tp=2, pp=2, rows=32, universal=bool(to))
    assert losses == plain_losses(model, 3, step=8) and step == client_state["iteration"] == 7


@pytest.mark.parametrize("keep, rows", [("all", None), ("all", 20), ("all", 32), ("layers", None)])
def test_universal_files_have_what_megatron_deepspeeds_loader_opens(keep, rows, tmp_path):
    model = trainable(1)
    folder, out = write_megatron(tmp_path / "run", model, 2, 2, keep=keep), tmp_path / "new" / "global_step7"
    facts = ["--fact=vocab_size=19", *([f"--fact=padded_vocab_size={rows}"] if rows else [])]
    command("convert", folder, out, "--to", "universal", *facts)
    assert (out.parent / "latest_universal").read_text() == "global_step7"
    for name in model["master"]:
        for slot in SLOTS:
            saved = torch.load(out / "zero" / name / f"{slot.replace('master', 'fp32')}.pt", weights_only=True)
            whole = model[slot][name] * (keep == "all" or slot == "master")
            whole = torch.cat([whole, 0 * whole])[: rows or 24] if name == EMBEDDING else whole
            assert torch.equal(saved["param"], whole) and saved["param"].dtype == torch.float32
            assert saved.get("cat_dim", 0) == name.endswith(("dense.weight", "4h_to_h.weight"))
    (file,) = out.glob("mp_rank_*_model_states.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        state = torch.load(file, weights_only=True)
    assert (state["mp_world_size"], state["iteration"]) == (1, 7 if keep == "all" else 0)
    assert state["lr_scheduler"]["num_steps"] == 4 * state["iteration"] and state["checkpoint_version"] == 3.0
    assert torch.equal(
        unified_ckpt.open(out).weights["3.mlp.dense_4h_to_h.bias"], model["master"]["3.mlp.dense_4h_to_h.bias"]
    )


MEASURED = """
import re, sys
import transformers.models.bloom.modeling_bloom, transformers.core_model_loading
import unified_ckpt.cli.commands, unified_ckpt.manager.search
from unified_ckpt.cli.app import app
def kib(field): return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before = kib("VmRSS")
app(sys.argv[1:], standalone_mode=False)
print((kib("VmHWM") - before) // 1024)
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_several_gigabytes_convert_in_bounded_memory(tmp_path):
    # The embedding alone is 640 MiB. All tensors are windows on one buffer, which keeps the writer small.
    shapes = bloom_shapes(layers=2, hidden=2048, rows=81920)
    noise = torch.randn(81920 * 2048 + 1000, generator=torch.Generator().manual_seed(0))
    model = {
        slot: {n: noise[3 * i + j :][: torch.Size(s).numel()].view(s) for i, (n, s) in enumerate(shapes.items())}
        for j, slot in enumerate(SLOTS)
    }
    try:
        folder = write_megatron(tmp_path / "run", model, 4, 1, 2, vocab=81900, heads=16)
        size = sum(file.stat().st_size for file in folder.iterdir())
        for flags in (["--to", "universal"], ["--names", "transformers"]):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            arguments = [sys.executable, "-c", MEASURED, "convert", folder, tmp_path / "out", *flags]
            used = int(subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()[-1])
            print(f"{size / 1e9:.2f} GB with {flags}: {used} MiB")
            assert size > 3e9 and used <= 512
        state = unified_ckpt.open(tmp_path / "out").optimizer_state
        for name, moment in as_bloom(unpadded(model, 81900)["exp_avg_sq"]).items():
            assert torch.equal(state[name]["exp_avg_sq"], moment)
    finally:
        shutil.rmtree(tmp_path)
