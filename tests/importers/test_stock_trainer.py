"""What the stock Trainer, torch.distributed.checkpoint and save_pretrained write."""

import json
import pickle
import shutil
import sys
from functools import partial

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

import unified_ckpt
from tests.importers.test_foreign_files import MakesFolder
from tests.support import models
from tests.support.oracle import assert_same_state, torch_state
from tests.support.ranks import run_ranks
from tests.support.stock import command, fingerprint, flip, opened_state, report
from tests.support.trainers import assert_same_run, resumed_copy, run_trainer
from unified_ckpt import CorruptCheckpointError, MismatchError
from unified_ckpt.conventions.model_config import UNCONVERTED

STOCK = {"unified_checkpoint": False, "num_train_epochs": 1}
SHARDED = {"fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
LORA = partial(models.lora, base_seed=5)
TIED = partial(models.llama, tie_word_embeddings=True, num_hidden_layers=2)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "saved, settings, resumed, make_model",
    [
        ("zero3", {}, (3, "zero2"), models.llama),
        ("ddp", {}, (1, "zero3"), models.mixtral),
        ("fsdp2", SHARDED, (3, "ddp"), TIED),
        slow("zero2", {}, (1, "plain"), TIED),
        slow("zero0", {}, (1, "zero1"), TIED),
        slow("ddp", {}, (3, "fsdp2"), TIED),
        slow("fsdp2", {}, (1, "zero2"), models.llama),
        slow("ddp", {}, (1, "zero2"), LORA),
        slow("zero3", {}, (1, "ddp"), LORA),
    ],
)
def test_a_stock_trainer_run_resumes_anywhere(saved, settings, resumed, make_model, tmp_path):
    unbroken = run_trainer(2, tmp_path / "run", saved, make_model=make_model, **STOCK, **settings)
    checkpoint = tmp_path / "run/checkpoint-3"
    again = resumed_copy(tmp_path, 3, *resumed, make_model=make_model, num_train_epochs=1, save_strategy="no")
    assert_same_state(again.states["start"], unbroken.states[3])
    assert_same_run(again, unbroken, 3)
    assert list(fingerprint(tmp_path / "resumed/checkpoint-3").values()) == list(fingerprint(checkpoint).values())
    if make_model is not LORA and saved != "zero0":
        assert_same_state(opened_state(checkpoint), unbroken.states[3], skip=["live/"])


@pytest.mark.slow
def test_with_the_flag_off_a_zero_run_goes_on_without_deepspeed(tmp_path):
    unbroken = run_trainer(2, tmp_path / "run", "zero2", **STOCK)
    (tmp_path / "run/checkpoint-3/latest").unlink()
    assert_same_run(resumed_copy(tmp_path, 3, 2, "ddp", **STOCK), unbroken, 3)


@pytest.mark.slow
def test_dropout_goes_on_exactly_from_a_converted_checkpoint(tmp_path):
    make = partial(models.llama, attention_dropout=0.3)
    unbroken = run_trainer(2, tmp_path / "stock", "ddp", make_model=make, **STOCK)
    command("convert", tmp_path / "stock/checkpoint-3", tmp_path / "run/checkpoint-3")
    assert_same_run(resumed_copy(tmp_path, 3, 2, "ddp", make_model=make, num_train_epochs=1), unbroken, 3, tolerance=0)


def test_lora_on_zero3_becomes_one_optimizer_file_and_an_adapter(tmp_path):
    run = run_trainer(2, tmp_path / "run", "zero3", make_model=LORA, **STOCK).states[5]
    trained = [name for name, param in models.build(LORA, 0).named_parameters() if param.requires_grad]
    for number, path in enumerate(["run", "run/checkpoint-5", "run/checkpoint-5/global_step5"]):
        command("export", tmp_path / path, "--optimizer", tmp_path / f"{number}.pt")
        state = torch.load(tmp_path / f"{number}.pt", weights_only=True)["state"]
        assert list(state) == trained
        got = {f"{slot}/{name}": value for name, slots in state.items() for slot, value in slots.items()}
        assert_same_state(got, run, skip=["weight/", "live/"])
    models.llama().config.save_pretrained(tmp_path / "base")
    for name, config in (("without", []), ("with", ["--config", tmp_path / "base"])):
        command("export", tmp_path / "run", "--model", tmp_path / name, *config)
        loaded = dict(peft.PeftModel.from_pretrained(models.llama(), tmp_path / name).named_parameters())
        assert all(torch.equal(loaded[param], run[f"weight/{param}"]) for param in trained)
        assert len(load_file(tmp_path / name / "adapter_model.safetensors")) == len(trained)
    # People delete the engine's folder to save space.
    shutil.rmtree(tmp_path / "run/checkpoint-5/global_step5")
    assert "optimizer state" in report("inspect", tmp_path / "run")["absent"]


def test_a_plain_lora_run_needs_the_config_of_its_base_for_names(tmp_path):
    run = run_trainer(1, tmp_path / "run", "plain", make_model=LORA, stop=2, **STOCK).states[2]
    assert "--config" in command("export", tmp_path / "run", "--optimizer", tmp_path / "o.pt", code=5)
    models.llama().config.save_pretrained(tmp_path / "base")
    command("convert", tmp_path / "run", tmp_path / "out", "--config", tmp_path / "base/config.json")
    assert_same_state(opened_state(tmp_path / "out"), {k: v for k, v in run.items() if "lora_" in k}, skip=["live/"])


@pytest.mark.parametrize("make_model", [models.mixtral, TIED, models.gpt2])
def test_a_model_folder_loads_as_weights_and_exports_as_it_was(make_model, tmp_path):
    saved, model = models.build(make_model, 1), models.build(make_model, 2)
    saved.save_pretrained(tmp_path / "hub", max_shard_size=3000)
    with pytest.raises(MismatchError, match="no optimizer state"):
        unified_ckpt.load(tmp_path / "hub", model, torch.optim.AdamW(model.parameters()))
    unified_ckpt.load(tmp_path / "hub", model)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)

    command("export", tmp_path / "hub", "--model", tmp_path / "out", "--dtype", "bf16", "--max-shard-size", "2KB")
    files = [sorted((tmp_path / name).glob("*.safetensors")) for name in ("hub", "out")]
    theirs, ours = ({name: t for file in found for name, t in load_file(file).items()} for found in files)
    assert len(files[1]) > 2
    torch.testing.assert_close(ours, {name: tensor.bfloat16() for name, tensor in theirs.items()}, rtol=0, atol=0)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), saved.bfloat16().state_dict(), rtol=0, atol=0)
    files[0][1].unlink()
    assert f"{files[0][1]} is missing" in command("inspect", tmp_path / "hub", code=4)


def test_a_config_that_does_not_fit_is_refused(tmp_path):
    models.llama().save_pretrained(tmp_path / "hub")
    config = json.loads((tmp_path / "hub/config.json").read_text())
    (tmp_path / "hub/config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    assert "model.layers.1" in command("export", tmp_path / "hub", "--model", tmp_path / "out", code=5)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module", params=["nested", "flattened"])
def dcp_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp") / "step-2"

    def work():
        model = fully_shard(models.build(models.Odd, 1))
        optimizer = torch.optim.AdamW(models.two_groups(model))
        for step in range(2):
            model(**models.batch(step))["loss"].backward()
            optimizer.step()
        options = StateDictOptions(flatten_optimizer_state_dict=request.param == "flattened")
        weights, state = get_state_dict(model, optimizer, options=options)
        nested = {"app": {"model": weights, "optim": state}}
        dcp.save(
            (nested if request.param == "nested" else {**weights, "optimizer": state}) | {"epoch": 4},
            checkpoint_id=folder,
        )
        return torch_state(model, optimizer)

    return folder, run_ranks(3, work)[0]


@pytest.mark.slow
def test_a_dcp_folder_opens_and_loads(dcp_run):
    folder, state = dcp_run
    assert_same_state(opened_state(folder.parent), state, skip=["live/"])
    model = models.build(models.Odd, 2)
    optimizer = torch.optim.AdamW(models.two_groups(model), lr=1.0)
    assert unified_ckpt.load(folder, model, optimizer)[1] == {"epoch": 4}
    assert_same_state(torch_state(model, optimizer), state)
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3, 4e-3]
    assert (report("inspect", folder)["world_size"], report("verify", folder)["without_checksums"]) == (3, [])


@pytest.mark.parametrize("fault", ["missing", "cut", "flipped", "no metadata", "code"])
def test_a_damaged_dcp_folder_is_refused_by_name(dcp_run, tmp_path, fault):
    folder = shutil.copytree(dcp_run[0], tmp_path / "copy")
    path = folder / (".metadata" if fault in ("no metadata", "code") else "__1_0.distcp")
    if fault == "flipped":
        flip(path, dcp_run[1]["weight/up.weight"][4].numpy().tobytes())
    elif fault in ("cut", "code"):
        path.write_bytes(
            path.read_bytes()[:-9] if fault == "cut" else pickle.dumps(MakesFolder(str(tmp_path / "made")))
        )
    else:
        path.unlink()
    with pytest.raises(CorruptCheckpointError, match=path.name):
        unified_ckpt.load(folder, models.Odd())
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("family", UNCONVERTED)
@pytest.mark.parametrize("tied", [False, True])
def test_common_families_open_without_transformers(family, tied, tmp_path, monkeypatch):
    # Many weights share a shape, so only the right order names the state rightly. Layer 10 sorts before 2 as text.
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size", "head_dim"], 4)
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 3 if tied else 11}
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=0, tie_word_embeddings=tied)
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.SGD(models.two_groups(model), momentum=0.9)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    monkeypatch.setitem(sys.modules, "transformers", None)
    checkpoint = unified_ckpt.open(tmp_path)
    assert checkpoint.aliases == ({"lm_head.weight": "model.embed_tokens.weight"} if tied else {})
    for name, param in model.named_parameters():
        assert torch.equal(checkpoint.weights[name], param), name
        torch.testing.assert_close(dict(checkpoint.optimizer_state[name]), optimizer.state[param], rtol=0, atol=0)
