"""One job of a framework, run three times: with the switch off, with it on until a kill, and on more ranks."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import unified_ckpt
from tests.frameworks import inputs
from tests.support import standin
from tests.support.launchers import ROOT
from tests.support.oracle import assert_same_state
from tests.support.ports import free_port
from unified_ckpt.format.manifest import MANIFEST

HERE = Path(__file__).parent
PROGRAMS = HERE / "programs"
STOP, STEPS = 2, 4
TOLERANCE = 1e-4
AUTO_RESUME = '{"auto_resume": true}'
# A global batch of 6 on the 2 ranks that start a job. Adam's usual epsilon would blow up rounding in tiny gradients.
TRAINING_ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "deepspeed": "zero3.json",
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 1,
    "optim": "adamw_torch",
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "max_steps": STEPS,
    "save_steps": STOP,
    "logging_steps": 1,
    "report_to": "none",
    "dataloader_num_workers": 0,
}
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "USE_HUB_KERNELS": "0",
    "WANDB_MODE": "disabled",
}
# What a stock checkpoint has only for its own resume.
STOCK_RESUME_FILES = re.compile(r"global_step\d+/.*|latest|zero_to_\w+\.py|rng_state.*|scheduler\.pt|optimizer\.pt")

not_in_ci = pytest.mark.skipif("ALL_FRAMEWORKS" not in os.environ, reason="scripts/test-frameworks.sh runs it")


@dataclass
class Workplace:
    """A folder with a model and a DeepSpeed config, in which the programs of one environment run."""

    folder: Path
    programs: Path = Path(sys.executable).parent
    # For a program that insists on CUDA devices.
    on_standin: bool = False
    # Whether the next command is killed, in the step after `STOP`.
    kills_next: bool = False

    def __post_init__(self):
        inputs.write_llama(self.folder / "model")
        (self.folder / "zero3.json").write_text(json.dumps(inputs.zero3_config()))

    @contextmanager
    def started(self, command, switch, log, **variables):
        """The running command. When the block ends, it and all that it has started are killed at once."""
        environment = {name: value for name, value in os.environ.items() if name != "UNIFIED_CHECKPOINT"}
        if self.on_standin:
            environment |= standin.environment()
        environment |= OFFLINE | {
            "PATH": f"{self.programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": f"{HERE / 'site'}{os.pathsep}{ROOT}",
            "HF_HOME": str(self.folder / "cache"),
            "MODELSCOPE_CACHE": str(self.folder / "cache"),
            "RECORDED_STATE": str(self.folder / "state.pt"),
            "RECORDED_STEP": str(STOP),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            **({"UNIFIED_CHECKPOINT": switch} if switch else {}),
            **{name: str(value) for name, value in variables.items()},
        }
        with open(log, "w") as output:
            words = [str(word) for word in command]
            process = psutil.Popen(words, cwd=self.folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            yield process
        finally:
            kill_tree(process)

    def run(self, *command, switch=None, **variables):
        """What a command that must succeed prints. `switch` is the value of UNIFIED_CHECKPOINT."""
        log = self.folder / f"command-{len(list(self.folder.glob('command-*.log')))}.log"
        killed, self.kills_next = self.kills_next, False
        with self.started(command, switch, log, **variables, **{"KILLED_THEN": 1} if killed else {}) as process:
            status = process.wait(timeout=900)
        as_planned = (self.folder / "state.pt").exists() and status != 0 if killed else status == 0
        assert as_planned, f"{log}:\n{log.read_text()[-12000:]}"
        return log.read_text()

    def take_state(self):
        """What the last command's job held just before the step after `STOP`. site/sitecustomize.py records it."""
        file = self.folder / "state.pt"
        state = torch.load(file)
        file.unlink()
        assert any(name.startswith("exp_avg_sq/") for name in state)
        return state


def kill_tree(process):
    """torchrun gives each rank a process group of its own, so a signal to one group would miss them."""
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        process.wait()


def torchrun(ranks):
    return ["torchrun", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def last_checkpoint(output):
    return output / f"checkpoint-{STEPS}"


def losses_in(checkpoint):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return [float(entry["loss"]) for entry in history if "loss" in entry]


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def stop_and_resume(workplace, train, switch="1", same_losses=True, sharded=True):
    """Check a job of a framework that is built on Trainer. Returns the stock and the resumed output folder.

    `train(ranks, output, switch)` runs the framework's command, and returns what it printed.
    """
    stock, ours = workplace.folder / "stock", workplace.folder / "ours"
    train(2, stock, None)
    expected = losses_in(last_checkpoint(stock))
    stock_files = files_in(last_checkpoint(stock))
    assert "rng_state_1.pth" in stock_files, "each rank trained alone"
    assert any("zero_pp_rank_1" in name for name in stock_files) == sharded, "Accelerate may fall back to DDP"
    unbroken_state = workplace.take_state()

    workplace.kills_next = True
    assert train(2, ours, switch).count("unified_ckpt is on") == 1
    assert_same_state(workplace.take_state(), unbroken_state)
    first_manifest = unified_manifest(ours / f"checkpoint-{STOP}")
    assert not last_checkpoint(ours).exists()

    printed = train(3, ours, switch)
    assert "may repeat and skip" not in printed
    assert_same_state(workplace.take_state(), unbroken_state)
    assert unified_manifest(ours / f"checkpoint-{STOP}") == first_manifest, "the job started afresh"
    assert unified_ckpt.open(last_checkpoint(ours)).world_size == 3
    resumed = losses_in(last_checkpoint(ours))
    if same_losses:
        assert_same_losses(resumed, expected)
    frameworks_own = {name for name in stock_files if not STOCK_RESUME_FILES.fullmatch(name)}
    assert frameworks_own - files_in(last_checkpoint(ours)) == set()
    unified_ckpt.open(last_checkpoint(ours)).verify()
    return stock, ours


def unified_manifest(checkpoint):
    return (checkpoint / MANIFEST).read_bytes()


def logits_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.arange(4, 40).view(3, 12)).logits


def assert_same_losses(ours, stock):
    print(f"Largest gap in the loss: {max(abs(a - b) for a, b in zip(ours, stock)):.1e}")
    assert len(set(stock)) == len(stock), "the job must learn, or a wrong resume would not show"
    assert list(ours) == pytest.approx(list(stock), abs=TOLERANCE)


def assert_same_outputs(ours, stock, other):
    """`other` is from a model that must differ, such as the untrained one."""
    print(f"Largest gap in the outputs: {(ours - stock).abs().max():.1e}")
    torch.testing.assert_close(ours, stock, rtol=0, atol=TOLERANCE)
    assert (stock - other).abs().max() > 100 * TOLERANCE
