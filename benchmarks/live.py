"""Saves, resumes and gathers of a live job, side by side with DeepSpeed's and torch's own.

    python -m benchmarks.live --folder DIR                    # 2 ranks, resumed on 3, on this host
    torchrun ... -m benchmarks.live --folder SHARED_DIR       # all launched ranks, resumed on three quarters

It uses GPUs if there are any. The folder needs 90 bytes for each parameter.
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
from pathlib import Path

import torch.distributed as dist

from benchmarks import report


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="on the storage to measure, seen by all ranks")
    parser.add_argument("--millions", type=float, default=168, help="of parameters")
    parser.add_argument("--stage", type=int, default=2, choices=[1, 2, 3])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save-ranks", type=int)
    parser.add_argument("--resume-ranks", type=int)
    parser.add_argument("--tokens", type=int, help="in a rank's batch: 8192 on a GPU, 16 on a CPU")
    parser.add_argument("--json", type=Path, help="keep the figures, for `python -m benchmarks.report`")
    args = parser.parse_args()
    launched = int(os.environ.get("WORLD_SIZE", 0))
    args.save_ranks = args.save_ranks or launched or 2
    args.resume_ranks = args.resume_ranks or (max(launched * 3 // 4, 1) if launched else 3)
    if launched and max(args.save_ranks, args.resume_ranks) > launched:
        parser.error(f"only {launched} ranks were launched")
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
                raise SystemExit(f"A rank failed while {phase}.")
            time.sleep(0.5)
    finally:
        for child in children:
            child.kill()
    return json.loads(store.get(f"figures/{phase}"))


def main():
    args, (store, variables) = arguments(), meet()
    folder = args.folder.resolve() / store.compare_set("folder", "", f"benchmark-{secrets.token_hex(4)}").decode()
    settings = {key: getattr(args, key) for key in ("millions", "stage", "rounds", "tokens")} | {"folder": str(folder)}
    leader = os.environ.get("RANK", "0") == "0"
    try:
        saving = run_phase(store, variables, "saving", args.save_ranks, settings)
        resuming = run_phase(store, variables, "resuming", args.resume_ranks, settings)
    finally:
        if leader:
            shutil.rmtree(folder, ignore_errors=True)
    if leader:
        title = f"{saving['job']}, {args.save_ranks} to {args.resume_ranks} ranks"
        run = {"title": title, "figures": saving["figures"] | resuming["figures"]}
        print(report.tables(run))
        if args.json:
            args.json.write_text(json.dumps(run))


if __name__ == "__main__":
    main()
