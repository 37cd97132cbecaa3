"""Whole programs under the real launchers, whose stores listen on loopback alone."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# Its sitecustomize.py binds the stores.
SITE = Path(__file__).with_name("site")


def launcher(name, ranks, module=False):
    """The start of a command line for "torchrun", "deepspeed" or "accelerate"."""
    port = free_port()
    where = ["--master_addr=127.0.0.1", f"--master_port={port}"]
    accelerate = [f"--num_processes={ranks}", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    words = {
        "torchrun": [f"--nproc_per_node={ranks}", *where],
        "deepspeed": [f"--num_accelerators={ranks}", *where],
        "accelerate": ["launch", *accelerate, "--use_deepspeed", "--deepspeed_config_file=zero.json"],
    }[name]
    return [BIN / name, *words, *["--module"] * module]


def environment(**variables):
    paths = filter(None, [str(SITE), str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), **variables}


def run(*command, cwd=ROOT, **variables):
    """What a command that must succeed prints."""
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), text=True, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
