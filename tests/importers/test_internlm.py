"""InternLM's checkpoints: the sample that the real program wrote, and other layouts from a writer."""

import shutil

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

import unified_ckpt
from tests.support.imported import INTERNLM, as_llama, assert_holds, expected, renamed
from tests.support.ranks import logged
from tests.support.stock import command, report
from tests.support.writers import internlm_shapes, random_model, write_internlm

MODEL = random_model(internlm_shapes())


def internlm_logits(weights, ids, heads, down="w3", base=1e4):
    """The forward pass of InternLM's training model, on one sequence."""

    def norm(x, name):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weights[f"model.{name}.weight"]

    def linear(x, name):
        return functional.linear(x, weights[f"model.{name}.weight"], weights.get(f"model.{name}.bias"))

    def rotate(x):
        first, second = x.chunk(2, -1)
        angles = torch.arange(len(ids))[:, None, None] * base ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1
        )

    x = next(value for name, value in weights.items() if "embedding" in name)[ids]
    for block in (f"blocks.{n}" for n in range(sum(name.endswith("Wqkv.bias") for name in weights))):
        q, k, v = linear(norm(x, f"{block}.norm1"), f"{block}.mixer.Wqkv").view(len(ids), 3, heads, -1).unbind(1)
        scores = torch.einsum("thd,shd->hts", rotate(q), rotate(k)) / q.shape[-1] ** 0.5
        scores += torch.full_like(scores, -torch.inf).triu(1)
        x = x + linear(torch.einsum("hts,shd->thd", scores.softmax(-1), v).flatten(1), f"{block}.mixer.out_proj")
        inner, up = norm(x, f"{block}.norm2"), "w2" if down == "w3" else "w3"
        gated = functional.silu(linear(inner, f"{block}.mlp.w1")) * linear(inner, f"{block}.mlp.{up}")
        x = x + linear(gated, f"{block}.mlp.{down}")
    return linear(norm(x, "norm"), "head")


def assert_exports(path, out, masters, heads, *flags, **form):
    command("export", path, "--model", out, "--dtype", "float32", *flags)
    model, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert type(model).__name__ == "LlamaForCausalLM" and not any(info.values())
    ids = torch.randint(40, (24,), generator=torch.Generator().manual_seed(0))
    gap = (model(ids[None]).logits[0] - internlm_logits(masters, ids, heads, **form)).abs().max().item()
    print("largest difference", gap)
    assert gap < 1e-5


def test_sample_opens_bit_equal_directly_and_converted(tmp_path):
    command("convert", INTERNLM, tmp_path / "own")
    command("convert", INTERNLM, tmp_path / "renamed", "--names", "transformers")
    for path in (INTERNLM, tmp_path / "own"):
        assert assert_holds(path, expected(INTERNLM), 3).client_state["context"]["num_consumed_tokens"] == 384
        assert_holds(path, renamed(expected(INTERNLM), as_llama), 3, names="transformers")
        assert "is whole" in command("verify", path)
    assert_holds(tmp_path / "renamed", renamed(expected(INTERNLM), as_llama), 3)
    command("diff", INTERNLM, tmp_path / "own")
    found = report("inspect", INTERNLM)
    assert (found["format"], found["step"], found["world_size"], found["notes"]) == ("internlm", 3, 4, [])
    assert found["layout"] == {"backend": "InternLM", "precision": "fp16", "model_parallel": "TP2 x PP1 x ZeRO2"}
    assert {"scheduler", "loss_scale"} <= set(found["sections"])
    command("export", INTERNLM, "--optimizer", tmp_path / "optimizer.pt")
    state = torch.load(tmp_path / "optimizer.pt", weights_only=True)["state"]
    assert all(torch.equal(state[name]["exp_avg"], value) for name, value in expected(INTERNLM)["exp_avg"].items())


def test_exported_sample_agrees_with_internlms_forward_pass(tmp_path):
    assert_exports(INTERNLM, tmp_path / "model", expected(INTERNLM)["master"], 6)


def sensitive(**form):
    """With norm weights near 1, so that attention is sharp enough for the rotary embedding to matter."""
    model = random_model(internlm_shapes(**form))
    return model | {"master": {n: v + ("norm" in n) for n, v in model["master"].items()}}


@pytest.mark.parametrize(
    "form, layout",
    [
        ({"layers": 3}, {"pp": 2, "zero": 2}),
        ({"by_vocab": True}, {"tp": 2, "pp": 2}),
        ({"layers": 6}, {"tp": 2, "pp": 2, "chunks": 2, "zero": 2}),
        ({}, {"tp": 4, "zero": 4, "in_order": True, "protocol": 5}),
        ({"layers": 2}, {"pp": 2, "zero": 12}),  # some ranks own nothing
        ({"layers": 11}, {"pp": 11}),
        ({"mlp": "w2"}, {"tp": 2, "zero": 3, "down": "w2"}),
    ],
    ids=str,
)
def test_other_layouts_read_back_bit_equal_and_export(form, layout, tmp_path):
    model = sensitive(**form)
    folder = write_internlm(tmp_path / "run [1]" / "5", model, **layout)
    with logged() as warnings:
        assert assert_holds(folder.parent, model, 5).step == 5
    assert not warnings
    assert_exports(folder, tmp_path / "model", model["master"], 4, down=layout.get("down", "w3"))


@pytest.mark.parametrize("form", [{"layer_norm": True}, {"mlp": "fc2"}, {"reward": True}], ids=str)
def test_variants_that_llama_cannot_express_convert_but_are_not_exported(form, tmp_path):
    model = random_model(internlm_shapes(**form))
    folder = write_internlm(tmp_path / "run", model, 2, 2, 2, down=form.get("mlp", "w3"))
    command("convert", folder, tmp_path / "converted")
    assert_holds(tmp_path / "converted", model, 5)
    assert "cannot express it" in command("export", folder, "--model", tmp_path / "out", code=5)


def test_weights_that_are_equal_once_cast_keep_their_own_masters(tmp_path):
    model = MODEL | {"master": {n: 1 + v / 1e4 if "norm" in n else v for n, v in MODEL["master"].items()}}
    assert_holds(write_internlm(tmp_path / "run", model, 2, 1, 3), model, 5)


@pytest.mark.parametrize("down", ["w2", "w3"])
def test_square_shards_ask_which_is_the_down_projection(down, tmp_path):
    model = sensitive(inner=32, mlp=down)
    folder = write_internlm(tmp_path / "run", model, 2, down=down)
    assert "--fact down_projection=VALUE" in command("convert", folder, tmp_path / "own", code=2)
    assert "expected w2 or w3" in command("inspect", folder, "--fact", "down_projection=w1", code=2)
    command("convert", folder, tmp_path / "own", "--fact", f"down_projection={down}")
    assert_holds(tmp_path / "own", model, 5)
    assert_exports(tmp_path / "own", tmp_path / "model", model["master"], 4, down=down)


def test_another_rotary_base_is_asked_for(tmp_path):
    model = sensitive()
    folder = write_internlm(tmp_path / "run", model, base=1e6)
    assert "--fact rope_theta=VALUE" in command("export", folder, "--model", tmp_path / "out", code=2)
    assert_exports(folder, tmp_path / "out", model["master"], 4, "--fact", "rope_theta=1e6", base=1e6)


def test_model_files_alone(tmp_path):
    (tmp_path / "run").mkdir()
    for file in INTERNLM.glob("model_tp*"):
        shutil.copy(file, tmp_path / "run")
    assert "optimizer starts fresh" in command("convert", tmp_path / "run", tmp_path / "own")
    assert "Pass --fact norm_epsilon=VALUE." in command("export", tmp_path / "own", "--model", tmp_path / "m", code=2)
    weights = {name: value.half().float() for name, value in expected(INTERNLM)["master"].items()}
    assert_exports(tmp_path / "own", tmp_path / "m", weights, 6, "--fact", "norm_epsilon=1e-5")


@pytest.mark.parametrize(
    "pattern", ["model_tp1_pp0*", "*tp1*", "*pp0*", "*pp1*", "*pp2*", "*tp0_pp1_zo0*", "*zo1*", "optimizer_tp1*"]
)
def test_a_missing_file_is_named(pattern, tmp_path):
    folder = write_internlm(tmp_path / "run", MODEL, 2, 3, 2)
    gone = sorted(folder.glob(pattern))
    for file in gone:
        file.unlink()
    assert f"{gone[0]} is missing" in command("inspect", folder, code=4)


@pytest.mark.parametrize(
    "other, pattern",
    [
        *(({"step": 6}, pattern) for pattern in ("model_tp1_pp1*", "*tp0_pp1_zo1*", "optimizer*", "*pp1*", "6.step")),
        ({}, "*tp0_pp1_zo1*"),
        ({"in_order": True}, "*tp0_pp1_zo1*"),
        ({"zero": 3}, "*zo2*"),
        ({"tp": 4}, "*tp[23]*"),
        ({"tp": 4}, "optimizer_tp[01]*"),
        ({"pp": 4}, "*pp[23]*"),
        ({"pp": 4}, "*pp0*"),
    ],
    ids=str,
)
def test_files_of_another_step_or_layout_are_refused(other, pattern, tmp_path):
    sizes = {"tp": 2, "pp": 2, "zero": 2}
    folder = write_internlm(tmp_path / "run", MODEL, **sizes)
    for file in write_internlm(tmp_path / "other", random_model(internlm_shapes(), 1), **sizes | other).glob(pattern):
        shutil.copy(file, folder)
    assert "mixes files from different saves" in command("inspect", folder, code=4)


def test_marks_of_completion(tmp_path):
    folder = write_internlm(tmp_path / "snapshot", MODEL)
    shutil.copy(folder / "5.step", folder / "2.step")
    assert unified_ckpt.open(folder).step == 5
    for mark in folder.glob("*.step"):
        mark.unlink()
    assert "5.step is missing" in command("verify", folder)


@pytest.mark.slow
def test_sample_converts_from_an_object_store(s3_server, s3_url):
    s3_server.copy_in(INTERNLM, f"{s3_url}/ckpt/3")
    assert_holds(f"{s3_url}/ckpt", expected(INTERNLM), 3)
    command("convert", f"{s3_url}/ckpt/3", f"{s3_url}/converted", "--names", "transformers")
    assert_holds(f"{s3_url}/converted", renamed(expected(INTERNLM), as_llama), 3)
