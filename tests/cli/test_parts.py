"""The commands on a checkpoint of several models, and on what unfinished saves leave."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import unified_ckpt
from tests.support import models
from tests.support.oracle import assert_same_state, torch_state
from tests.support.ranks import run_ranks
from tests.support.stock import command, fingerprint, flip, report
from unified_ckpt.saving import commit

CRITIC = "../[bold]critic :smile:"


def trained(make, seed, steps=2):
    model = models.build(make, seed)
    optimizer = torch.optim.AdamW(models.two_groups(model))
    for step in range(steps):
        model(**models.batch(step))["loss"].backward()
        optimizer.step()
    return model, optimizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts") / "step"
    actor, critic, ema = trained(models.Odd, 1), trained(models.frozen, 2, steps=3), models.build(models.Odd, 3)
    unified_ckpt.save(folder, *actor, parts={CRITIC: critic, "ema": ema})
    return folder, actor, critic, ema


def test_inspect_shows_every_part(saved):
    found = report("inspect", saved[0])
    assert list(found["parts"]) == [CRITIC, "ema"] and found["parts"]["ema"]["optimizer"] is None
    assert (found["optimizer"]["steps"], found["parts"][CRITIC]["optimizer"]["steps"]) == ([2], [3])
    assert report("inspect", saved[0], "--part", CRITIC) == found["parts"][CRITIC]
    assert f"part       {CRITIC!r}" in command("inspect", saved[0])
    assert f"It has {CRITIC!r}, 'ema'." in command("inspect", saved[0], "--part", "Ema", code=5)


def test_verify_finds_damage_in_a_part(saved, tmp_path):
    assert report("verify", saved[0])["parts"] == [CRITIC, "ema"]
    copy = shutil.copytree(saved[0], tmp_path / "copy")
    flip(next(copy.glob("*/rank-*")), saved[3].up.weight.detach().numpy().tobytes())
    assert "up.weight" in command("verify", copy, code=4)


def test_convert_keeps_every_part_or_takes_one(saved, tmp_path):
    folder, actor, critic, ema = saved
    assert report("convert", folder, tmp_path / "all")["parts"] == [CRITIC, "ema"]
    command("convert", folder, tmp_path / "one", "--part", CRITIC)
    new = [trained(make, 9, steps=0) for make in (models.Odd, models.frozen, models.frozen, models.Odd)]
    unified_ckpt.load(tmp_path / "all", *new[0], parts={CRITIC: new[1], "ema": new[3][0]})
    unified_ckpt.load(tmp_path / "one", *new[2])
    for loaded, original in zip(new, (actor, critic, critic)):
        assert_same_state(torch_state(*loaded), torch_state(*original))
    torch.testing.assert_close(new[3][0].state_dict(), ema.state_dict(), rtol=0, atol=0)

    command("convert", folder, tmp_path / "small", "--optimizer-precision", "bf16")
    assert report("inspect", tmp_path / "small", "--part", CRITIC)["lossy"]["optimizer_precision"] == "bf16"


def test_diff_compares_part_by_part(saved, tmp_path):
    folder, actor, critic, _ = saved
    unified_ckpt.save(tmp_path / "moved", *actor, parts={CRITIC: critic, "ema": models.build(models.Odd, 4)})
    unified_ckpt.save(tmp_path / "alone", *critic)
    unified_ckpt.save(tmp_path / "fewer", *actor, parts={CRITIC: critic})
    found = report("diff", folder, tmp_path / "moved", code=1)
    assert not found["tensors"] and found["parts"][CRITIC]["equal"] and found["parts"]["ema"]["tensors"]
    assert "the part 'ema'" in command("diff", folder, tmp_path / "fewer", code=1)
    command("diff", folder, tmp_path / "moved", "--part", CRITIC)
    command("diff", folder, tmp_path / "alone", "--first-part", CRITIC)


@pytest.mark.parametrize("words", ["export --optimizer", "export --model", "convert --to universal"])
def test_an_output_of_one_model_names_the_parts_that_it_leaves_out(words, saved, tmp_path):
    first, *rest = words.split()
    assert f"also holds {CRITIC!r}, 'ema'" in command(first, saved[0], *rest, tmp_path / "main")
    assert report(first, saved[0], "--part", CRITIC, *rest, tmp_path / "critic")["parts_left_out"] == []
    model, optimizer = saved[2]
    if "--optimizer" in rest:
        moment = torch.load(tmp_path / "critic")["state"]["down.weight"]["exp_avg"]
        assert torch.equal(moment, optimizer.state[model.down.weight]["exp_avg"])
    else:
        assert torch.equal(unified_ckpt.open(tmp_path / "critic").weights["down.weight"], model.down.weight)


def test_a_whole_model_beside_an_adapter_is_not_exported_as_one(tmp_path):
    actor, reference = models.lora(), models.llama()
    actor.save_pretrained(tmp_path / "step")
    unified_ckpt.save(tmp_path / "step", actor, parts={"reference": reference})
    command("export", tmp_path / "step", "--part", "reference", "--model", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), reference.state_dict(), rtol=0, atol=0)


def test_clean_lists_what_a_killed_save_left_and_removes_it_when_told(tmp_path):
    def killed_save():
        if (child := os.fork()) == 0:
            commit.Manifest.encode = lambda self: os._exit(0)
            unified_ckpt.save(tmp_path / "step-2", model)
        os.waitpid(child, 0)

    model = models.Odd()
    unified_ckpt.save(tmp_path / "step-1", model)
    assert "no leftovers" in command("clean", tmp_path)
    whole = fingerprint(tmp_path)
    run_ranks(1, killed_save)
    (data,), before = (tmp_path / "step-2").glob("unified-*"), fingerprint(tmp_path)
    text = command("clean", tmp_path)
    assert str(data) in text and "--yes" in text and fingerprint(tmp_path) == before
    (removed,) = report("clean", tmp_path, "--yes")["leftovers"]
    assert removed["removed"] and removed["bytes"] > 1000 and fingerprint(tmp_path) == whole
    command("clean", tmp_path / "absent", code=3)


def test_a_parts_counter_returns_as_it_was_and_is_compared(tmp_path):
    def schedule(milestones):
        model = models.build(models.Odd, 1)
        return model, torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD(model.parameters()), milestones)

    for name, milestones in ("a", [3, 3, 5]), ("b", [4]):
        model, scheduler = schedule(milestones)
        unified_ckpt.save(tmp_path / name, model, parts={"schedule": scheduler})
    unified_ckpt.load(tmp_path / "a", model, parts={"schedule": scheduler})
    assert scheduler.milestones == {3: 2, 5: 1}
    found = report("diff", tmp_path / "a", tmp_path / "b", code=1)
    assert list(found["parts"]["schedule"]["values"]) == ["state/milestones"]
    with pytest.raises(unified_ckpt.OptionError, match="'critic' is a tuple"):
        unified_ckpt.save(tmp_path / "c", model, parts={"critic": (model, None, 5)})


def test_an_export_does_not_replace_a_pipe(saved, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe or device" in command("export", saved[0], "--optimizer", tmp_path / "pipe", "--force", code=2)
    assert (tmp_path / "pipe").is_fifo()
