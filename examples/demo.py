"""Train under ZeRO-3 on 2 ranks, stop, resume on 3, and compare with a run that never stopped.

Arguments go to finetune.py: `--model HuggingFaceTB/SmolLM2-135M-Instruct` takes a real model in place of a tiny one.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import unified_ckpt

ROOT = Path(__file__).resolve().parent.parent
STOP, END = 4, 8
# Each rank needs a GPU of its own.
ON_GPUS = torch.cuda.device_count() >= 3
RANKS = "GPUs" if ON_GPUS else "ranks"


def train(ranks: int, folder: Path, *flags: str) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]
    script = ["examples/finetune.py", "examples/finetune.yaml", "--model=tiny", f"--max_steps={END}", *sys.argv[1:]]
    hidden = {} if ON_GPUS else {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launch, *script, f"--output_dir={folder}", *flags]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | hidden, text=True, capture_output=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(*(f"  {line}\n" for line in done.stderr.splitlines() if "global batch" in line), sep="", end="")


def losses(folder: Path) -> dict[int, float]:
    history = json.loads((folder / f"checkpoint-{END}" / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry["loss"] for entry in history if "loss" in entry}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, moved = Path(scratch, "unbroken"), Path(scratch, "moved")
        print(f"Training {END} steps on 2 {RANKS}.", flush=True)
        train(2, unbroken)
        print(f"Training again on 2 {RANKS}, stopping after step {STOP}.", flush=True)
        train(2, moved, f"--stop_at={STOP}")
        print(f"Resuming on 3 {RANKS}, with the same config.", flush=True)
        train(3, moved)

        expected, got = losses(unbroken), losses(moved)
        print("\nstep  ranks   unbroken    resumed")
        for step in expected:
            print(f"{step:4}  {2 if step <= STOP else 3:5}  {expected[step]:9.6f}  {got[step]:9.6f}")
        gap = max(abs(expected[step] - got[step]) for step in expected)
        print(f"Largest gap: {gap:.1e}\n")

        state = torch.load(moved / f"checkpoint-{END}" / "optimizer.pt", weights_only=True, mmap=True)["state"]
        name, first = next(iter(state.items()))
        print(f"optimizer.pt holds {len(state)} parameters, such as {name}:")
        print(f"  step {first['step']:.0f}, exp_avg {tuple(first['exp_avg'].shape)}")
        same = torch.equal(first["exp_avg"], unified_ckpt.open(moved).optimizer_state[name]["exp_avg"])
        print(f"  equal to the checkpoint's: {same}")
    sys.exit(0 if same and gap < 1e-3 else "The resumed run is not the unbroken one.")


if __name__ == "__main__":
    main()
