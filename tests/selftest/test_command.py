"""The selftest as users start it."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import standin
from tests.support.launchers import environment, launcher

pytestmark = pytest.mark.slow


def start(folder, *flags, ranks=None, by="torchrun", **variables):
    python = launcher(by, ranks, module=True) if ranks else [sys.executable, "-m"]
    command = [*python, "unified_ckpt", "selftest", "--folder", folder, "--size", "200KB", *flags]
    return subprocess.Popen(
        command, env=environment(**variables), text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process):
    printed, logged = process.communicate(timeout=600)
    print(logged)
    return process.returncode, printed


def test_one_process_passes_with_no_launcher_and_no_compiler(tmp_path):
    code, table = finish(start(tmp_path / "runs", CXX="false", TORCH_EXTENSIONS_DIR=str(tmp_path / "built")))
    assert code == 0 and table.startswith("Selftest in") and table.endswith("checks passed.\n"), table
    assert not os.listdir(tmp_path)


def test_two_ranks_share_one_stand_in_device_under_torchrun(tmp_path):
    code, printed = finish(start(tmp_path, "--json", ranks=2, **standin.environment(devices=1)))
    report = json.loads(printed)
    assert code == 0 and report["passed"], printed
    assert (report["setup"]["device"], report["setup"]["backend"]) == ("stand-in (shared by 2 ranks)", "nccl")
    saves = [check for check in report["checks"] if check["name"].startswith(("blocking", "background", "gather"))]
    assert len(saves) == 4
    assert all(0 < check["device_memory_after"] <= check["device_memory_before"] for check in saves), printed
    assert not os.listdir(tmp_path)


@pytest.mark.exhaustive
def test_two_ranks_pass_under_deepspeeds_launcher(tmp_path):
    code, table = finish(start(tmp_path, ranks=2, by="deepspeed"))
    assert code == 0 and "restart on 1 of 2 rank(s)" in table and "checks passed." in table, table


def test_sigterm_still_gives_the_table_and_an_empty_folder(tmp_path):
    process = start(tmp_path)
    while not list(tmp_path.glob("*/probe-0")) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    code, table = finish(process)
    assert code == 1 and "Stopped by a signal" in table and not os.listdir(tmp_path)
