"""One optimizer file from a live job."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors import safe_open
from transformers.optimization import Adafactor

import unified_ckpt
from tests.support import models
from tests.support.engines import OFFLOAD, Layout, make_engine, train
from tests.support.oracle import engine_state
from tests.support.ranks import error_of, run_ranks
from unified_ckpt.exporters import outputs as export
from unified_ckpt.saving import gather


def gather_run(layout, file, make_model=models.Odd, **options):
    def work():
        # Small windows make tensors span several buckets.
        export.WINDOW_BYTES = gather.WINDOW_BYTES = 512
        engine = make_engine(layout, make_model, seed=1)
        train(engine, range(3))
        unified_ckpt.gather_optimizer(file, engine, **options)
        return engine_state(engine), train(engine, [3]), engine_state(engine)

    return run_ranks(layout.world, work)[0]


def assert_holds(file_state, state):
    assert {f"{slot}/{name}" for name, values in file_state.items() for slot in values} == {
        key for key in state if not key.startswith(("weight/", "live/"))
    }
    for name, values in file_state.items():
        for slot, value in values.items():
            assert torch.equal(value, state[f"{slot}/{name}"].to(value.dtype)), (slot, name)


@pytest.mark.parametrize(
    "layout, make_model",
    [
        (Layout(2, 3, "bf16"), models.lora),
        (Layout(3, 2, zero={"round_robin_gradients": True} | OFFLOAD), models.Odd),
        (Layout(2, 0), models.gpt2),
        (Layout(1, 1), models.mixtral),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_file_has_whole_tensors_under_the_models_names(tmp_path, layout, make_model):
    state, *_ = gather_run(layout, tmp_path / "optimizer.pt", make_model)
    file = torch.load(tmp_path / "optimizer.pt", weights_only=True, mmap=True)
    trained = {name: param for name, param in make_model().named_parameters() if param.requires_grad}
    assert file.keys() == {"state", "param_groups"} and file["state"].keys() == trained.keys()
    assert all(file["state"][name]["exp_avg"].shape == param.shape for name, param in trained.items())
    assert_holds(file["state"], state)
    assert zipfile.ZipFile(tmp_path / "optimizer.pt").testzip() is None


@pytest.mark.parametrize(
    "layout, keys, tolerance",
    [
        # A fixed scale, since DeepSpeed halves the gradients in a step that doubles it.
        (Layout(2, 1, "fp16", config={"fp16": {"enabled": True, "loss_scale": 64}}), "name", 1e-3),
        (Layout(3, 2, zero={"round_robin_gradients": True}), "index", 1e-6),
    ],
)
def test_a_plain_adamw_continues_from_it(tmp_path, layout, keys, tolerance):
    state, _, after = gather_run(layout, tmp_path / "optimizer.pt", models.llama, keys=keys, masters=True)
    file, model = torch.load(tmp_path / "optimizer.pt", weights_only=True), models.build(models.llama, 2)
    labels = {name: label for g in file["param_groups"] for name, label in zip(g["param_names"], g["params"])}
    assert list(labels.values()) == (list(labels) if keys == "name" else list(range(len(labels))))
    model.load_state_dict({name: file["masters"][label] for name, label in labels.items()})
    optimizer = torch.optim.AdamW([{"params": group["params"]} for group in models.two_groups(model)], lr=5)
    optimizer.load_state_dict(file)
    model(**models.batch(3)).loss.backward()
    optimizer.step()
    for name, param in model.named_parameters():
        assert not torch.equal(param, state[f"weight/{name}"])
        torch.testing.assert_close(param.detach(), after[f"weight/{name}"], atol=tolerance, rtol=0)
        assert optimizer.state[param]["step"] == 4


@pytest.mark.slow
def test_it_opens_where_this_package_is_not_installed(tmp_path):
    gather_run(Layout(2, 2), tmp_path / "optimizer.pt")
    script = (
        "import sys, torch; sys.modules['unified_ckpt'] = sys.modules['deepspeed'] = None\n"
        "print(torch.load(sys.argv[1], weights_only=True)['state']['up.weight']['exp_avg_sq'].view(-1).shape[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "optimizer.pt"]).strip() == b"55"


def test_safetensors(tmp_path):
    state, *_ = gather_run(Layout(3, 3, "bf16"), tmp_path / "adam.safetensors", masters=True)
    with safe_open(tmp_path / "adam.safetensors", "pt") as file:
        tensors = {key.replace("master/", "weight/"): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        assert [group["lr"] for group in json.loads(file.metadata()["param_groups"])] == [1e-2, 4e-3]
    assert tensors.keys() == {key for key in state if not key.startswith("live/")} - {"weight/shift", "weight/order"}
    assert all(torch.equal(tensor, state[key].to(tensor.dtype)) for key, tensor in tensors.items())


def test_a_save_can_write_it_and_open_reads_the_same(tmp_path):
    def work():
        engine = make_engine(Layout(3, 2, "bf16", config={"unified_checkpoint": {"gather_optimizer": True}}))
        train(engine, range(2))
        engine.save_checkpoint(tmp_path, client_state={"epoch": 4})
        return engine_state(engine)

    state = run_ranks(3, work)[0]
    assert_holds(torch.load(tmp_path / "global_step2" / "optimizer.pt", weights_only=True)["state"], state)
    checkpoint = unified_ckpt.open(tmp_path)
    assert_holds(checkpoint.optimizer_state, state)
    assert all(torch.equal(checkpoint.weights[k[7:]], v) for k, v in state.items() if k.startswith("weight/"))
    assert torch.equal(checkpoint.weights["head.weight"], state["weight/embed.weight"])
    assert (checkpoint.step, checkpoint.world_size, checkpoint.client_state) == (2, 3, {"epoch": 4})
    assert "nothing" not in checkpoint.weights and checkpoint.param_groups[1]["lr"] == 4e-3
    checkpoint.verify()
    (tmp_path / "global_step2" / "optimizer.pt").write_bytes(b"")
    assert "optimizer.pt has 0 bytes" in error_of(checkpoint.verify)[1]


def test_a_gather_that_cannot_work_fails_on_every_rank_and_training_goes_on(tmp_path):
    (tmp_path / "file").touch()

    def adafactor(groups):
        return Adafactor(groups, lr=1e-2, relative_step=False)

    def work():
        engine = make_engine(Layout(2, 2))
        train(engine, [0])
        unwritable = error_of(unified_ckpt.gather_optimizer, tmp_path / "file" / "optimizer.pt", engine)
        train(engine, [1])
        config = {"unified_checkpoint": {"gather_optimizer": True}}
        return unwritable, error_of(make_engine, Layout(2, 2, config=config, optimizer=adafactor))

    for unwritable, sharded in run_ranks(2, work):
        assert unwritable[0] is unified_ckpt.StorageError and "file/optimizer.pt" in unwritable[1]
        assert sharded[0] is unified_ckpt.UnsupportedError and "Adafactor" in sharded[1]
