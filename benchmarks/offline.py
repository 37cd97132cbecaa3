"""Whole commands against DeepSpeed's scripts: wall time, and peak private memory beyond the imports.

    python -m benchmarks.offline [--stage 3] [--millions 25 250] [--repeats 3] [--folder DIR]

Stock DeepSpeed trains a bf16 Llama for one step on two CPU ranks and saves it. The commands then take turns, each
as a new process with the checkpoint in the page cache. Ours test every checksum and end only once their output is on
the disk, and DeepSpeed's do neither, so the time of a `sync` afterwards is given too.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ENVIRONMENT = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
OURS = [sys.executable, "-m", "unified_ckpt"]
IMPORTS = {
    "ours": "import unified_ckpt.cli.app, unified_ckpt.cli.commands, unified_ckpt.manager.search",
    "deepspeed": "import deepspeed",
}


def write_checkpoint(folder, millions, stage):
    import torch
    import transformers

    from tests.support.engines import Layout, make_engine, micro_step
    from tests.support.ranks import run_ranks

    width = 64 * round((millions * 1e6 / (12 * 12)) ** 0.5 / 64)
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=12, architectures=["LlamaForCausalLM"], **sizes)

    def make_model():
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config).bfloat16()
        noise = torch.randn(width * width * 3, dtype=torch.bfloat16) / 50  # far quicker than the model's own init
        for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
            tensor.data.view(-1).copy_(noise[: tensor.numel()])
        return model

    def work():
        layout = Layout(2, stage, "bf16", {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7})
        engine = make_engine(layout, make_model)
        ids = torch.randint(128, (1, 2))
        micro_step(engine, {"input_ids": ids, "labels": ids})
        engine.save_checkpoint(folder)
        return sum(getattr(param, "ds_numel", param.numel()) for param in engine.module.parameters())

    count = run_ranks(2, work, seconds=3600)[0]
    config.save_pretrained(folder)
    print(f"{count / 1e6:.0f}M parameters, {sum(p.stat().st_size for p in folder.rglob('*')) / 1e9:.2f} GB on disk")


def private_bytes(process):
    """Anonymous memory of a process and its children. Mapped files are left out, since the kernel can drop them."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            info = member.memory_info()
            total += info.rss - info.shared
    return total


def measure(command):
    os.sync()  # so that no command pays for the writes of the one before
    with tempfile.TemporaryFile() as log:
        start, peak, used = time.perf_counter(), 0, sum(os.times()[2:4])
        process = psutil.Popen(list(map(str, command)), env=ENVIRONMENT, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, private_bytes(process))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        os.sync()
        durable = time.perf_counter() - start
        log.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{log.read().decode()}")
    return seconds, peak, durable, sum(os.times()[2:4]) - used


def commands_for(run, out):
    universal = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--input_folder", run / "global_step1"]
    # Each command, what it imports, and the command that it is held against.
    return {
        "zero_to_fp32.py": (
            [sys.executable, run / "zero_to_fp32.py", run, out, "--safe_serialization"],
            "deepspeed",
            None,
        ),
        "export --model": ([*OURS, "export", run, "--model", out, "--dtype", "float32"], "ours", "zero_to_fp32.py"),
        "ds_to_universal": ([*universal, "--output_folder", out], "deepspeed", None),
        "convert": ([*OURS, "convert", run, out], "ours", "ds_to_universal"),
        "convert --to universal": ([*OURS, "convert", run, out, "--to", "universal"], "ours", "ds_to_universal"),
    }


def in_turns(commands, out, repeats, rest=0):
    results = {name: [] for name in commands}
    for _ in range(repeats):
        for name, (command, _, _) in commands.items():
            time.sleep(rest)
            results[name].append(measure(command))
            shutil.rmtree(out)
    return results


def save_stock(run, millions, stage):
    options = ["--write", str(run), "--millions", str(round(millions)), "--stage", str(stage)]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.offline", *options], env=ENVIRONMENT, check=True, stdout=sys.stderr
    )


def export_figures(folder, millions, rounds, rest):
    """For `benchmarks.live`: the seconds of each command and a sync."""
    save_stock(folder / "run", millions, 3)
    commands = commands_for(folder / "run", folder / "out")
    results = in_turns(
        {name: commands[name] for name in ("zero_to_fp32.py", "export --model")}, folder / "out", rounds, rest
    )
    return {name: [[durable] for _, _, durable, _ in turns] for name, turns in results.items()}


def compare(run, out, repeats, imports):
    commands = commands_for(run, out)
    results = in_turns(commands, out, repeats)
    medians = {name: statistics.median(run[0] for run in runs) for name, runs in results.items()}
    synced = {name: statistics.median(run[2] for run in runs) for name, runs in results.items()}
    print(
        "\n| Command | Median s | Range | Speed-up | With sync | Speed-up | CPU s | MiB beyond imports |\n"
        + "|---" * 8
        + "|"
    )
    for name, (_, imported, rival) in commands.items():
        times, peaks, _, used = zip(*results[name])
        ratios = [f"{table[rival] / table[name]:.1f}x" if rival else "" for table in (medians, synced)]
        memory = max(0, max(peaks) - imports[imported]) >> 20
        cells = f"{medians[name]:.1f} | {min(times):.1f} to {max(times):.1f} | {ratios[0]} | {synced[name]:.1f}"
        print(f"| `{name}` | {cells} | {ratios[1]} | {statistics.median(used):.1f} | {memory} |")
    print(f"\nLoad average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--millions", type=int, nargs="+", default=[25, 250], help="parameters of each model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; the system's temporary folder by default")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        return write_checkpoint(args.write, args.millions[0], args.stage)
    print(f"--help: {statistics.median(measure([*OURS, '--help'])[0] for _ in range(3)):.2f} s")
    imports = {name: measure([sys.executable, "-c", code])[1] for name, code in IMPORTS.items()}
    for millions in args.millions:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            run = Path(folder, "run")
            save_stock(run, millions, args.stage)
            compare(run, Path(folder, "out"), args.repeats, imports)


if __name__ == "__main__":
    main()
