"""Megatron-DeepSpeed's checkpoints: the sample that the real program wrote, and other layouts from a writer."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import unified_ckpt
from tests.support.imported import BLOOM, as_bloom, assert_holds, expected, renamed, unpadded
from tests.support.ranks import logged
from tests.support.stock import command, flip, report
from tests.support.writers import EMBEDDING, bloom_shapes, random_model, write_megatron

MODEL = random_model(bloom_shapes())


def test_sample_opens_bit_equal_directly_and_converted(tmp_path):
    command("convert", BLOOM, tmp_path / "own")
    command("convert", BLOOM, tmp_path / "renamed", "--names", "transformers")
    command("convert", tmp_path / "own", tmp_path / "later", "--names", "transformers")
    for path in (BLOOM, tmp_path / "own"):
        checkpoint = assert_holds(path, expected(BLOOM), 4, names="transformers")
        assert checkpoint.step == 3 and checkpoint.client_state["tokens"] == 144
        assert unified_ckpt.open(path).weights[EMBEDDING].shape == (53, 16)
    for name in ("renamed", "later"):
        assert assert_holds(tmp_path / name, expected(BLOOM), 4).aliases.keys() == {"lm_head.weight"}
    command("diff", BLOOM, tmp_path / "own")
    command("diff", BLOOM, tmp_path / "later", "--names", "transformers")
    for path in (BLOOM, tmp_path / "own", tmp_path / "renamed"):
        assert "is whole" in command("verify", path)


def test_inspect_and_the_optimizer_file(tmp_path):
    found = report("inspect", BLOOM)
    assert (found["format"], found["step"], found["world_size"], found["notes"]) == ("megatron", 3, 4, [])
    assert found["layout"]["model_parallel"] == "TP2 x PP2 x DP1" and "scheduler" in found["sections"]
    assert [group["weight_decay"] for group in found["optimizer"]["groups"]] == [0.1, 0.1, 0.0]
    command("export", BLOOM, "--optimizer", tmp_path / "optimizer.pt", "--names", "transformers")
    state = torch.load(tmp_path / "optimizer.pt", weights_only=True)["state"]
    for name, moment in expected(BLOOM)["exp_avg_sq"].items():
        assert torch.equal(state[name]["exp_avg_sq"], moment) and state[name]["step"] == 4


@pytest.mark.parametrize("way", ["export", "export after convert", "convert"])
def test_transformers_opens_the_result_and_gives_the_samples_logits(way, tmp_path):
    if way == "export after convert":
        command("convert", BLOOM, tmp_path / "own")
    if way == "convert":
        command("convert", BLOOM, tmp_path / "model", "--names", "transformers")
    else:
        command("export", BLOOM if way == "export" else tmp_path / "own", "--model", tmp_path / "model")
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert (type(model).__name__, model.dtype) == ("BloomForCausalLM", torch.bfloat16) and not any(info.values())
    truth = load_file(BLOOM.parent / "expected.safetensors")
    gap = (model.float()(truth["input_ids"]).logits - truth["logits"]).abs().max().item()
    print("largest difference", gap)
    assert gap < 0.03
    for key, value in json.loads((BLOOM.parent / "config.json").read_text()).items():
        assert key in ("pad_token_id", "transformers_version") or getattr(model.config, key) == value, key


@pytest.mark.parametrize(
    "sizes, options",
    [
        ((2, 1, 2), {"apex": False}),
        ((1, 2, 3), {}),  # with padding in the groups
        ((3, 5, 1), {}),  # the first stage has one matrix, and so one group less
        ((1, 1, 12), {"apex": False}),  # rank 10 sorts before rank 2
        ((2, 2, 5), {"fp16": True}),
    ],
    ids=str,
)
def test_other_layouts_read_back_bit_equal(sizes, options, tmp_path):
    folder = write_megatron(tmp_path / "run [1]" / "global_step7", MODEL, *sizes, **options)
    with logged() as warnings:
        checkpoint = assert_holds(folder.parent, unpadded(MODEL), 8)
    assert not warnings and checkpoint.step == 7
    for group in checkpoint.param_groups:
        assert {MODEL["master"][name].ndim for name in group["params"]} == {2 if group["weight_decay"] else 1}


def test_layer_numbers_above_99(tmp_path):
    model = random_model(bloom_shapes(layers=99, hidden=2))
    write_megatron(tmp_path / "run", model, pp=2, heads=1)
    assert_holds(tmp_path / "run", renamed(unpadded(model), as_bloom), 8, names="transformers")


def test_drifted_replicas_are_averaged_with_a_warning(tmp_path):
    name = "4.input_layernorm.weight"
    write_megatron(tmp_path / "run", MODEL, 3, 2, edit=lambda n, value, stage, rank: value + rank / 8 * (n == name))
    mean = {s: v | {name: (v[name] + (v[name] + 0.125) + (v[name] + 0.25)) / 3} for s, v in unpadded(MODEL).items()}
    assert f"are averaged: {name} by up to 0.25" in command("convert", tmp_path / "run", tmp_path / "converted")
    assert_holds(tmp_path / "converted", mean, 8)
    assert "are averaged" in command("inspect", tmp_path / "converted")


def test_a_damaged_replica_is_not_taken_for_drift(tmp_path):
    folder = write_megatron(tmp_path / "run", MODEL, 2)
    moment = MODEL["exp_avg"]["4.input_layernorm.weight"]
    flip(folder / "bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt", moment.numpy().tobytes())
    assert "does not match its checksum" in command("convert", folder, tmp_path / "converted", code=4)
    assert not (tmp_path / "converted").exists()


def test_the_first_stages_embedding_is_taken(tmp_path):
    write_megatron(tmp_path / "run", MODEL, 2, 2, edit=lambda n, value, stage, rank: value + stage * (n == EMBEDDING))
    with logged() as warnings:
        assert_holds(tmp_path / "run", unpadded(MODEL), 8)
    assert "last stage's embedding differs" in warnings[0]


def test_without_optimizer_files_the_weights_are_the_masters(tmp_path):
    shutil.copytree(BLOOM, tmp_path / "run", ignore=shutil.ignore_patterns("bf16_zero*"))
    assert "optimizer starts fresh" in command("convert", tmp_path / "run", tmp_path / "converted")
    assert "optimizer starts fresh" in command("inspect", tmp_path / "converted")
    checkpoint = unified_ckpt.open(tmp_path / "converted", names="transformers")
    assert checkpoint.step == 3 and not checkpoint.optimizer_state
    for name, master in expected(BLOOM)["master"].items():
        assert torch.equal(checkpoint.weights[name], master.bfloat16())
    assert "no optimizer state" in command("export", tmp_path / "run", "--optimizer", tmp_path / "o.pt", code=5)


def test_layer_files_alone_ask_for_what_they_lack(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    shutil.copytree(BLOOM, run, ignore=shutil.ignore_patterns("*mp_rank*"))
    assert "all 64 rows" in command("inspect", run)
    assert "Pass --fact vocab_size=VALUE." in command("convert", run, out, code=2)
    assert "--fact vocab_size=VALUE --fact heads=VALUE" in command("export", run, "--model", out, code=2)
    command("convert", run, tmp_path / "own", "--fact", "vocab-size = 53")
    assert "Pass --fact heads=VALUE." in command("export", tmp_path / "own", "--model", out, code=2)
    command("export", tmp_path / "own", "--model", out, "--fact", "heads=4")
    command("export", run, "--model", tmp_path / "by config", "--config", BLOOM.parent)
    for folder in (out, tmp_path / "by config"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.config.n_head == 4
        assert all(torch.equal(p, expected(BLOOM)["master"][n].bfloat16()) for n, p in model.named_parameters())


@pytest.mark.parametrize(
    "keep, facts, said",
    [
        ("layers", ["vocab_size=25"], "has 24 rows"),
        ("layers", ["vocab=19"], "expected vocab_size"),
        ("layers", ["vocab_size=19", "heads"], "expected a positive int"),
        ("layers", ["vocab_size=-1"], "expected a positive int"),
        ("layers", ["vocab_size=19", "heads=5"], "does not divide"),
        ("all", ["heads=3"], "records heads as 6, not 3"),
    ],
)
def test_wrong_facts_are_refused(keep, facts, said, tmp_path):
    folder = write_megatron(tmp_path / "run", MODEL, keep=keep)
    assert said in command("export", folder, "--model", tmp_path / "out", *(f"--fact={f}" for f in facts), code=2)


def test_an_older_writer_that_left_out_the_vocabulary(tmp_path):
    folder = write_megatron(tmp_path / "run", MODEL, 2, vocab=None)
    assert "--fact vocab_size=" in command("convert", folder, tmp_path / "out", code=2)
    assert_holds(folder, unpadded(MODEL), 8, facts={"vocab_size": 19})


@pytest.mark.parametrize(
    "keep, pattern",
    [
        ("all", "layer_04-model_01*"),
        ("all", "layer_07*"),
        ("all", "mp_rank_00*"),
        ("all", "mp_rank_0[23]*"),
        ("all", "mp_rank*"),
        ("all", "*pp_rank_1_mp_rank_03*"),
        ("all", "*pp_rank_1_*"),
        ("layers", "layer_01*"),
        ("layers", "layer_05*"),
        ("layers", "layer_07*"),
        ("layers", "*model_01*"),
    ],
)
def test_a_missing_file_is_named(keep, pattern, tmp_path):
    folder = write_megatron(tmp_path / "run", MODEL, 2, 2, 2, keep=keep)
    gone = sorted(folder.glob(pattern))
    for file in gone:
        file.unlink()
    assert f"{gone[0]} is missing" in command("inspect", folder, code=4)


@pytest.mark.parametrize("other", [{"step": 9}, {"step": 7}, {"tp": 3}, {"pp": 3}, {"dp": 3}], ids=str)
@pytest.mark.parametrize("pattern", ["layer_04-model_01*", "mp_rank_02*", "*pp_rank_1_mp_rank_02*", "bf16*", "*"])
def test_files_of_another_step_or_layout_are_refused(other, pattern, tmp_path):
    sizes = {"tp": 2, "pp": 2, "dp": 2}
    folder = write_megatron(tmp_path / "run", MODEL, **sizes)
    second = random_model(bloom_shapes(), seed=1)
    for file in write_megatron(tmp_path / "other", second, **sizes | other).glob(pattern):
        # A larger job's files, copied in without replacing any.
        if pattern != "*" or not (folder / file.name).exists():
            shutil.copy(file, folder)
    if (pattern == "*" and "step" in other) or (pattern.startswith("mp") and other == {"step": 7}):
        assert_holds(folder, unpadded(MODEL), 8)  # nothing that came in is different
    else:
        assert "mixes files from different saves" in command("inspect", folder, code=4)


@pytest.mark.parametrize(
    "change, options, said",
    [
        ({"tied_modules.embed.position_embeddings.weight": (8, 12)}, {"position": "absolute"}, "no place for"),
        ({}, {"position": "rotary"}, "no ALiBi"),
        ({f"tied_modules.embed.word_embeddings.norm.{k}": None for k in ("weight", "bias")}, {}, "not absent"),
    ],
)
def test_a_model_that_is_not_bloom_converts_but_is_not_exported(change, options, said, tmp_path):
    shapes = {name: shape for name, shape in (bloom_shapes() | change).items() if shape}
    model = random_model(dict(sorted(shapes.items(), key=lambda item: not item[0].startswith("tied"))))
    command("convert", write_megatron(tmp_path / "run", model, 2, 2, **options), tmp_path / "converted")
    assert_holds(tmp_path / "converted", unpadded(model), 8)
    assert said in command("export", tmp_path / "run", "--model", tmp_path / "out", code=5)


def test_tensors_whose_split_is_not_known_are_refused(tmp_path):
    gated = {n: (2 * s[0], *s[1:]) if "h_to_4h" in n else s for n, s in bloom_shapes().items()}
    assert "glu-activation" in command("inspect", write_megatron(tmp_path / "glu", random_model(gated), 2), code=5)
    extra = random_model(bloom_shapes(layers=1) | {"3.gate.weight": (2, 12)})
    assert "how 3.gate.weight is split" in command("inspect", write_megatron(tmp_path / "new", extra, 2), code=5)


def test_other_pipelines_are_not_taken_for_bloom(tmp_path):
    folder = write_megatron(tmp_path / "run", MODEL, keep="layers")
    for old, new in ((3, 2), (4, 3), (5, 4), (7, 5)):
        (folder / f"layer_0{old}-model_00-model_states.pt").rename(folder / f"layer_0{new}-model_00-model_states.pt")
    assert "Microsoft's fork" in command("inspect", folder, code=5)
    for file in folder.iterdir():
        torch.save({"weight": torch.ones(2)}, file)
    assert "not by Megatron-DeepSpeed's GPT model" in command("inspect", folder, code=5)


def test_optimizer_state_inside_the_model_files_is_not_dropped_unasked(tmp_path):
    folder = write_megatron(tmp_path / "run", MODEL, keep="weights", fp16=True, inner={"fp32_groups_flat": []})
    assert "--allow-no-optimizer" in command("convert", folder, tmp_path / "out", code=5)
    command("convert", folder, tmp_path / "out", "--allow-no-optimizer")


def test_no_pickled_class_is_run(tmp_path):
    class Hook:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    command("convert", write_megatron(tmp_path / "run", MODEL, hook=Hook()), tmp_path / "converted")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_neither_program_nor_deepspeed_is_imported(tmp_path):
    script = """
import sys
from unified_ckpt.cli.app import app
for number, path in enumerate(sys.argv[2:]):
    for to in ("unified", "universal"):
        app(["convert", path, f"{sys.argv[1]}/{to}{number}", "--to", to], standalone_mode=False)
print(sorted({"deepspeed", "megatron", "internlm", "transformers"} & sys.modules.keys()))
"""
    paths = [tmp_path, BLOOM, BLOOM.parents[1] / "internlm-a" / "checkpoint"]
    output = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True).stdout
    assert output.count("Wrote") == 4 and output.endswith("[]\n")
