"""Saves, resumes and gathers, side by side with DeepSpeed's, Trainer's and torch's own.

    python -m benchmarks.live --folder DIR                    # every row: 2 ranks, resumed on 3, on this host
    python -m benchmarks.live --folder DIR --only trainer s3  # some rows
    torchrun ... -m benchmarks.live --folder SHARED_DIR       # all launched ranks, resumed on three quarters

It uses GPUs if there are any. The folder needs 100 bytes for each parameter. benchmarks/requirements.txt lists what the
tracker and the plot need, and the s3 rows need the tests' S3 server.
"""

import argparse
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch.distributed as dist

from benchmarks import report

# The groups of rows that can run under a launcher, and those that need all ranks on one machine or use none.
ON_ANY_CLUSTER = ["engine", "trainer", "fsdp"]
ON_ONE_MACHINE = ["slow", "s3", "export", "scale"]
# What the ranks get to know.
SETTINGS = ("millions", "stage", "rounds", "tokens", "rest", "tracker")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="on the storage to measure, seen by all ranks")
    parser.add_argument("--only", nargs="+", choices=ON_ANY_CLUSTER + ON_ONE_MACHINE, help="these groups of rows")
    parser.add_argument("--millions", type=float, default=110, help="of parameters")
    parser.add_argument("--stage", type=int, default=2, choices=[1, 2, 3], help="of the bare engine")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rest", type=float, default=1, help="idle seconds before each contender's turn")
    parser.add_argument("--save-ranks", type=int)
    parser.add_argument("--resume-ranks", type=int)
    parser.add_argument("--light-ranks", type=int, default=1024, help="in the scale rows")
    parser.add_argument("--tokens", type=int, help="in a rank's batch: 8192 on a GPU, 16 on a CPU")
    parser.add_argument("--tracker", default="wandb", choices=["wandb", "none"], help="Trainer's; it stays offline")
    parser.add_argument("--json", type=Path, help="keep the figures, for `python -m benchmarks.report`")
    parser.add_argument("--manual", action="store_true", help="rewrite the table and the plot of docs/performance.md")
    args = parser.parse_args()
    launched = int(os.environ.get("WORLD_SIZE", 0))
    args.only = args.only or (ON_ANY_CLUSTER if launched else ON_ANY_CLUSTER + ON_ONE_MACHINE)
    args.save_ranks = args.save_ranks or launched or 2
    args.resume_ranks = args.resume_ranks or (max(launched * 3 // 4, 1) if launched else 3)
    if launched and max(args.save_ranks, args.resume_ranks) > launched:
        parser.error(f"only {launched} ranks were launched")
    if launched and set(args.only) & set(ON_ONE_MACHINE):
        parser.error(f"run {', '.join(ON_ONE_MACHINE)} without a launcher")
    needed = ["wandb"] * ("trainer" in args.only and args.tracker == "wandb") + ["matplotlib"] * args.manual
    if missing := [name for name in needed if not find_spec(name)]:
        parser.error(f"{' and '.join(missing)} must be installed: pip install -r benchmarks/requirements.txt")
    return args


def meet():
    """The store at which ranks meet, and what they need in their environment to find it."""
    if "RANK" in os.environ:
        return next(dist.rendezvous("env://"))[0], {}
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # Before torch 2.13, libuv's server could not take a bound socket.
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False)
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return store, where | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run_phase(store, variables, phase, world, settings):
    """A job cannot change its size, so each phase has processes of its own. Launched ranks beyond `world` sit out."""
    ranks = [int(os.environ["RANK"])] if "RANK" in os.environ else range(world)
    children = []
    for rank in (rank for rank in ranks if rank < world):
        place = {"RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_RANK": os.environ.get("LOCAL_RANK", str(rank))}
        command = [sys.executable, "-m", "benchmarks.phases", phase, json.dumps(settings)]
        children.append(subprocess.Popen(command, env=os.environ | variables | place, stdout=subprocess.DEVNULL))
    try:
        while not store.check([f"figures/{phase}"]) or any(child.poll() is None for child in children):
            if any(child.poll() for child in children):
                raise SystemExit(f"A rank failed in {phase}.")
            time.sleep(0.5)
    finally:
        for child in children:
            child.kill()
    return json.loads(store.get(f"figures/{phase}"))


class Benchmark:
    """One method for each group of rows. Each gets a folder of its own."""

    def __init__(self, args):
        self.args, (self.store, self._variables) = args, meet()
        self.hardware, self.figures = f"{os.cpu_count()} CPU cores", {}

    def engine(self, folder):
        self._phase("engine.saving", self.args.save_ranks, folder)
        self._phase("engine.resuming", self.args.resume_ranks, folder)

    def trainer(self, folder):
        self._phase("trainer.saving", self.args.save_ranks, folder)
        self._phase("trainer.resuming", self.args.save_ranks, folder)

    def fsdp(self, folder):
        self._phase("fsdp.saving", self.args.save_ranks, folder)
        self._phase("fsdp.resuming", self.args.resume_ranks, folder)

    def slow(self, folder):
        self._phase("fsdp.saving_slowly", self.args.save_ranks, folder)

    def s3(self, folder):
        from benchmarks.slow_storage import DelayingProxy
        from tests.support.buckets import KEY, SECRET, seaweedfs

        with seaweedfs() as server, DelayingProxy(server.port) as proxy:
            values = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "SESSION_TOKEN": ""}
            values |= {"ENDPOINT_URL": proxy.endpoint, "ENDPOINT_URL_S3": proxy.endpoint}
            values |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
            values |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
            variables = {f"AWS_{name}": value for name, value in values.items()}
            self._phase("fsdp.saving_to_a_bucket", self.args.save_ranks, folder, variables)
            self._phase("fsdp.resuming_from_a_bucket", self.args.resume_ranks, folder, variables)

    def scale(self, folder):
        from benchmarks import scale

        command = [sys.executable, "-m", "benchmarks.coordination", folder, self.args.light_ranks, self.args.rounds]
        # torch may warn once for each connection.
        quiet = os.environ | {"TORCH_CPP_LOG_LEVEL": "ERROR"}
        self.figures |= json.loads(subprocess.check_output(list(map(str, command)), env=quiet))
        self.figures["70B: largest share"] = [[scale.largest_share_of_the_model_file(1024)]]

    def export(self, folder):
        from benchmarks import offline

        self.figures |= offline.export_figures(folder, self.args.millions, self.args.rounds, self.args.rest)

    def _phase(self, phase, world, folder, variables=()):
        settings = {key: getattr(self.args, key) for key in SETTINGS} | {"folder": str(folder), "url": "s3://runs/a"}
        result = run_phase(self.store, self._variables | dict(variables), phase, world, settings)
        self.hardware = result["hardware"]
        self.figures |= result["figures"]


def main():
    args = arguments()
    benchmark, leader = Benchmark(args), os.environ.get("RANK", "0") == "0"
    name = benchmark.store.compare_set("folder", "", f"benchmark-{secrets.token_hex(4)}").decode()
    for group in args.only:
        folder, start = args.folder.resolve() / f"{name}-{group}", time.monotonic()
        try:
            getattr(benchmark, group)(folder)
        finally:
            if leader:
                shutil.rmtree(folder, ignore_errors=True)
        run = {key: getattr(args, key) for key in (*SETTINGS, "save_ranks", "resume_ranks", "light_ranks")}
        run |= {"hardware": benchmark.hardware, "figures": benchmark.figures}
        if leader:
            print(f"{group}: {time.monotonic() - start:.0f} s, load average {os.getloadavg()[0]:.1f}", file=sys.stderr)
        if leader and args.json:
            args.json.write_text(json.dumps(run))
    if leader:
        print(report.text(run))
    if leader and args.manual:
        report.rewrite_manual(run)


if __name__ == "__main__":
    main()
