"""Whole programs under the real launchers: unmodified scripts, and the examples."""

import json
import re
import shutil
import sys

import pytest

import unified_ckpt
from tests.support.faults import names_in
from tests.support.launchers import ROOT, launcher, run
from tests.support.trainers import deepspeed_config, saved_state

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "sft, legs",
    [
        ("0", [("deepspeed", 1, 4), ("accelerate", 3, 6)]),
        pytest.param("1", [("torchrun", 3, 6)], marks=pytest.mark.exhaustive),
    ],
)
def test_a_script_that_never_imports_the_package_resumes_on_other_ranks(tmp_path, sft, legs):
    (tmp_path / "zero.json").write_text(json.dumps(deepspeed_config(3)))
    flags = "--unified_checkpoint --deepspeed zero.json --use_cpu --max_steps 6 --save_steps 2 --logging_steps 1"
    flags += " --per_device_train_batch_size 6 --learning_rate 0.01 --optim adamw_torch --bf16 false"

    def train(name, ranks, folder, **variables):
        script = ["unified_ckpt.run", ROOT / "tests/scripts/unaware.py", *flags.split(), f"--output_dir={folder}"]
        run(*launcher(name, ranks, module=True), *script, cwd=tmp_path, SFT=sft, **variables)
        return [e["loss"] for e in saved_state(tmp_path / folder / f"checkpoint-{variables['STOP']}")["log_history"]]

    unbroken = train("torchrun", 2, "unbroken", STOP="6")
    shutil.copytree(tmp_path / "unbroken" / "checkpoint-2", tmp_path / "moved" / "checkpoint-2")
    for name, ranks, stop in legs:
        assert train(name, ranks, "moved", STOP=str(stop), RESUME="1") == pytest.approx(unbroken[:stop], abs=1e-4)
        assert unified_ckpt.open(tmp_path / "moved").world_size == ranks


@pytest.mark.exhaustive
def test_the_demo_with_a_pretrained_model():
    printed = run(sys.executable, "examples/demo.py", "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--block_size=8")
    print(printed)
    assert "Keeping the global batch of 12" in printed and "exp_avg (49152, 576)" in printed
    assert float(re.search(r"Largest gap: (\S+)", printed)[1]) < 1e-3


def test_the_engine_example(tmp_path):
    assert "step 10:" in run(*launcher("torchrun", 2), "examples/engine_loop.py", tmp_path)
    printed = run(*launcher("torchrun", 1), "examples/engine_loop.py", tmp_path)
    assert "step 1:" not in printed and float(re.search(r"step 11: loss (\S+)", printed)[1]) < 4.5
    assert names_in(tmp_path) == ["global_step15", "global_step20", "latest"]


@pytest.mark.exhaustive
def test_the_lora_example(tmp_path):
    run(*launcher("torchrun", 2), "examples/lora_scores.py", "train", tmp_path)
    scores = re.findall(r"^score (\S+)", run(sys.executable, "examples/lora_scores.py", "score", tmp_path), re.M)
    assert len(set(scores)) > 1 and all(-1 <= float(score) <= 1 for score in scores)


@pytest.mark.parametrize("name", ["torchrun", "deepspeed"])
def test_the_launchers_stores_listen_on_loopback_alone(tmp_path, name):
    (tmp_path / "listeners.py").write_text(
        "import psutil, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "for process in (psutil.Process(), psutil.Process().parent()):\n"
        "    print(*(f'listens on {c.laddr.ip}' for c in process.connections() if c.status == 'LISTEN'), sep='\\n')\n"
    )
    printed = run(*launcher(name, 1), tmp_path / "listeners.py")
    assert set(re.findall(r"listens on (\S+)", printed)) == {"127.0.0.1"}
