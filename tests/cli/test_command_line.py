"""The `unified-ckpt` command, and DeepSpeed's universal format in both directions."""

import argparse
import os
import pty
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from deepspeed.checkpoint import ds_to_universal
from safetensors.torch import load_file

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, Run, assert_continues, make_engine, resume_run, save_run, train
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import run_ranks
from tests.support.stock import SAMPLES, command, fingerprint, flip, opened_state, report, stock_run
from unified_ckpt.conventions import model_config
from unified_ckpt.exporters import outputs as export
from unified_ckpt.format.safetensors import CHUNK_BYTES
from unified_ckpt.manager.search import open_source

OLD = SAMPLES / "ds0.16-z2-roundrobin"
UNIVERSAL = {"checkpoint": {"load_universal": True}}


def one_group(model):
    return [{"params": list(model.parameters())}]


def python(*args, **options):
    return subprocess.run([sys.executable, *map(str, args)], text=True, timeout=200, stdout=subprocess.PIPE, **options)


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "unified_ckpt", "convert", "--help", stderr=subprocess.PIPE)
    assert result.returncode == 0 and "--input_folder" in result.stdout
    assert not any(f" {name}\n" in result.stderr for name in ("torch", "numpy"))


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_deepspeed_is_never_imported(tmp_path):
    script = "import atexit, sys, unified_ckpt.cli.app as c; atexit.register(lambda: print(*sys.modules)); c.app()"
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    result = python("-c", script, "convert", OLD / "checkpoint", tmp_path / "out", stderr=theirs, env=environment)
    os.close(theirs)
    assert result.returncode == 0 and b"Writing" in os.read(ours, 1 << 16)
    os.close(ours)
    assert {"torch", "deepspeed", "transformers"} & set(result.stdout.split()) == {"torch"}


def test_inspect_says_what_is_there_and_what_is_not(tmp_path):
    path = shutil.copytree(SAMPLES / "ds0.17-z3-lora-nofrozen/checkpoint", tmp_path / "[bold]run :smile:")
    found, expected = report("inspect", path), load_file(SAMPLES / "ds0.17-z3-lora-nofrozen/expected.safetensors")
    trained = sum(tensor.numel() for name, tensor in expected.items() if name.startswith("master/"))
    assert (found["format"], found["step"], found["world_size"]) == ("deepspeed", 3, 2)
    assert found["layout"] == {"backend": "DeepSpeed ZeRO-3", "precision": "bf16", "release": "0.17.6"}
    assert found["bytes"] == {"parameter": 4 * trained, "optimizer": 8 * trained}
    assert (found["optimizer"]["state"], found["optimizer"]["steps"]) == (["exp_avg", "exp_avg_sq"], [3])
    text = command("inspect", path)
    assert f"{path}/global_step3" in text and "absent     frozen weights" in text
    assert "[bold]run :smile:/global_step3" in command("inspect", path, "--tag", "global_step4", code=3)


def test_diff_finds_the_tensor_and_the_size_of_a_difference(tmp_path):
    stock_run(Layout(2, 2), tmp_path / "stock")
    model = models.build(models.Odd, 2)
    optimizer = torch.optim.AdamW(models.two_groups(model))
    unified_ckpt.load(tmp_path / "stock", model, optimizer)
    unified_ckpt.save(tmp_path / "same", model, optimizer, step=3)
    assert report("diff", tmp_path / "stock", tmp_path / "same")["compared"] == 3 * len(list(model.parameters())) + 2

    optimizer.state[model.up.weight]["exp_avg"][2, :3] += 0.25
    optimizer.param_groups[1]["lr"] = 0.5
    unified_ckpt.save(tmp_path / "moved", model, optimizer, step=3)
    found = report("diff", tmp_path / "stock", tmp_path / "moved", code=1)
    assert found["tensors"] == {"optimizer.exp_avg/up.weight": {"largest": pytest.approx(0.25), "elements": 3}}
    assert found["values"]["lr/up.bias"] == [4e-3, 0.5]
    assert "exp_avg/up.weight: by up to 0.25" in command("diff", tmp_path / "stock", tmp_path / "moved", code=1)
    assert not report("diff", tmp_path / "stock", tmp_path / "moved", "--tolerance", 0.3, code=1)["tensors"]
    command("diff", tmp_path / "stock", tmp_path / "moved", "--weights-only")

    model.gain.data[0], model.up, model.extra = float("nan"), torch.nn.Linear(5, 4), torch.nn.Parameter(torch.ones(1))
    unified_ckpt.save(tmp_path / "other", model)
    found = report("diff", tmp_path / "stock", tmp_path / "other", "--weights-only", code=1)
    assert (found["tensors"]["weight/gain"]["largest"], found["only_in_second"]) == ("Infinity", ["weight/extra"])
    assert found["values"]["shape/weight/up.bias"] == [[11], [4]]
    assert not report("diff", tmp_path / "other", tmp_path / "other")["tensors"]


def test_export_gives_the_masters_to_from_pretrained_and_torch(tmp_path):
    expected, out = load_file(OLD / "expected.safetensors"), tmp_path / "out"
    both = "--model", out, "--optimizer", out / "optimizer.pt", "--keys", "index"
    command("export", OLD / "checkpoint", *both, "--config", OLD, "--dtype", "float32", "--max_shard_size", "4KiB")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert len(list(out.glob("model-*.safetensors"))) > 2 and model.dtype == torch.float32
    params = dict(model.named_parameters())
    saved = torch.load(out / "optimizer.pt")
    optimizer = torch.optim.AdamW([{"params": [params[n] for n in g["param_names"]]} for g in saved["param_groups"]])
    optimizer.load_state_dict(saved)
    for name, param in params.items():
        assert torch.equal(param, expected[f"master/{name}"])
        assert torch.equal(optimizer.state[param]["exp_avg_sq"], expected[f"exp_avg_sq/{name}"])

    assert "--config" in command("export", OLD / "checkpoint", "--model", out, "--force")
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"] and (out / "optimizer.pt").exists()
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", model_config.UNCONVERTED)
def test_families_exported_without_transformers_get_the_files_of_save_pretrained(family, tied, tmp_path):
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 9,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 4,
    }
    settings = {"vocab_size": 11, "num_hidden_layers": 1, "pad_token_id": 0, "tie_word_embeddings": tied}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes, **settings)
    )
    model.save_pretrained(tmp_path)
    unified_ckpt.save(tmp_path / "step", model)
    assert model_config.is_saved_as_it_is(open_source(tmp_path / "step"))
    command("export", tmp_path / "step", "--model", tmp_path / "out")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", tmp_path))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_export_can_leave_out_frozen_weights(tmp_path):
    sample = SAMPLES / "ds0.14-z3-lora"
    command(
        "export",
        sample / "checkpoint",
        "--model",
        tmp_path / "out",
        "--exclude_frozen_parameters",
        "-t",
        "global_step3",
    )
    trained = {name[7:] for name in load_file(sample / "expected.safetensors") if name.startswith("master/")}
    assert load_file(tmp_path / "out/model.safetensors").keys() == trained


@pytest.mark.parametrize(
    "words",
    [["convert"], ["convert", "--to", "universal"], ["export", "--model"], ["export", "--optimizer"]],
    ids=" ".join,
)
def test_output_appears_whole_and_replaces_nothing_unasked(words, tmp_path):
    source, out = shutil.copytree(OLD / "checkpoint", tmp_path / "run"), tmp_path / "a/out"
    args = words[0], source, *words[1:]
    command(*args, out)
    before = fingerprint(tmp_path)
    assert "--force" in command(*args, out, code=2)
    inside = source / "global_step3" / ("mp_rank_00_model_states.pt" if "--optimizer" in words else "")
    assert "never changed" in command(*args, inside, "--force", code=2)
    assert fingerprint(tmp_path) == before
    command(*args, out, "--force")
    assert len(fingerprint(tmp_path)) == len(before)

    master = load_file(OLD / "expected.safetensors")[
        f"{'exp_avg' if '--optimizer' in words else 'master'}/lm_head.weight"
    ]
    needle = master[7, :2].numpy().tobytes()
    flip(next(path for path in source.glob("*/*optim_states.pt") if needle in path.read_bytes()), needle)
    before = fingerprint(tmp_path)
    assert report(*args, out, "--force", code=4)["error"] == "CorruptCheckpointError"
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize(
    "args, code, said",
    [
        (["inspect", SAMPLES / "oldest-z3"], 3, "Did you mean"),
        (["export", OLD / "checkpoint"], 2, "--optimizer FILE"),
        (["export", OLD / "checkpoint", "--model", "out", "--dtype", "int8"], 2, "bfloat16"),
        (["export", OLD / "checkpoint", "--model", "out", "--max-shard-size", "big"], 2, "500MB"),
        (["export", OLD / "checkpoint", "--model", "out", "--config", "."], 2, "config.json"),
        (["export", OLD / "checkpoint", "--optimizer", "."], 2, "folder"),
        (["export", OLD / "checkpoint", "--optimizer", OLD / "about.txt/o.pt"], 6, "about.txt"),
        (["convert", OLD / "checkpoint"], 2, "a folder to write"),
        (["convert", OLD / "checkpoint", OLD / "about.txt"], 2, "is a file"),
        (["convert", OLD / "checkpoint", "out", "--to", "pt"], 2, "universal"),
    ],
)
def test_bad_arguments(args, code, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert said in command(*args, code=code)
    assert not list(tmp_path.iterdir())


def test_tensors_larger_than_every_buffer_convert_and_export(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "WINDOW_BYTES", 1 << 20)
    model = torch.nn.Linear(1031, 2 * CHUNK_BYTES // 4000)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    command("convert", tmp_path, tmp_path / "a")
    command("convert", tmp_path / "a", tmp_path / "b", "--to", "universal")
    command("export", tmp_path / "b", "--model", tmp_path / "c")
    torch.testing.assert_close(load_file(tmp_path / "c/model.safetensors"), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make, saved, resumed, flags",
    [
        (stock_run, Layout(2, 2, "fp16", {"round_robin_gradients": True}), Layout(2, 2, "fp16"), ""),
        (save_run, Layout(2, 1, "fp16"), Layout(2, 1, "fp16"), "--zero-stage 1"),
        (stock_run, Layout(2, 3), Layout(3, 1), ""),
        (save_run, Layout(2, 2), Layout(3, 3), ""),
        (save_run, Layout(1, 2), Layout(2, 3), "--zero-stage 3"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_stock_deepspeed_resumes_from_our_universal_output(make, saved, resumed, flags, tmp_path):
    # Stage 3's own loader gives every group the first one's settings.
    groups = one_group if resumed.stage == 3 else models.two_groups
    unbroken = make(saved, tmp_path / "run", groups=groups, save={"client_state": {"epoch": 2}})
    old_flags = "--num_extract_workers", 8, "--num_merge_workers=1", "--inject_missing_state", "--no_strict"
    folders = "--input_folder", tmp_path / "run/global_step3", "--output_folder", tmp_path / "out/u"
    command("convert", *folders, *old_flags, *flags.split())

    def work():
        unified_ckpt.disable()
        engine = make_engine(replace(resumed, config=UNIVERSAL), seed=2, groups=groups)
        assert engine.load_checkpoint(tmp_path / "out")[1]["epoch"] == 2 and engine.global_steps == 3
        return Run(engine_state(engine), train(engine, range(3, 6)), engine_state(engine))

    assert_continues(run_ranks(resumed.world, work)[0], unbroken, 0 if saved.world == resumed.world else 1e-5)
    assert_same_state(opened_state(tmp_path / "out"), unbroken.state, skip=["live/"])


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.slow
def test_the_output_of_ds_to_universal_resumes_with_its_frozen_weights(stage, tmp_path):
    unbroken = stock_run(Layout(2, stage), tmp_path / "run", models.frozen)
    folders = {"input_folder": str(tmp_path / "run/global_step3"), "output_folder": str(tmp_path / "out/u")}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": False}
    run_ranks(
        1, ds_to_universal.main, argparse.Namespace(**folders, **flags, num_extract_workers=1, num_merge_workers=1)
    )
    assert report("inspect", tmp_path / "out")["format"] == "universal"
    command("diff", tmp_path / "run", tmp_path / "out")
    assert_continues(resume_run(Layout(1, 5 - stage), tmp_path / "out", models.frozen), unbroken, 1e-5)
    (tmp_path / "out/u/zero/conv.bias/exp_avg.pt").unlink()
    assert "zero/conv.bias/exp_avg.pt" in command("verify", tmp_path / "out", code=4)
