"""Save, load and the NCCL gather on real GPUs. With several, the resume is on another count."""

import shutil
import subprocess
import sys

import pytest
import torch

from tests.conftest import OUTER_ENVIRONMENT
from tests.test_launchers import ROOT, launcher

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus():
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.check_output(ask, env=OUTER_ENVIRONMENT)) if shutil.which("nvidia-smi") else 0
    return min(count, 4) or pytest.skip("no GPU")


@pytest.mark.parametrize("saved, resumed", [(2, 3), (3, 0)])
def test_save_load_and_gather(tmp_path, gpus, saved, resumed):
    environment = OUTER_ENVIRONMENT | {"PYTHONPATH": str(ROOT), "NCCL_SOCKET_IFNAME": "lo"}
    for ranks, stage, leg in [(gpus, saved, "save"), (max(gpus - 1, 1), resumed, "resume")]:
        command = [*launcher("torchrun", ranks), ROOT / "tests/scripts/on_gpu.py", tmp_path, str(stage), leg]
        subprocess.run(command, env=environment, check=True, timeout=600)
    expected = torch.load(tmp_path / "expected.pt")[0]
    for file in (tmp_path / "global_step3" / "optimizer.pt", tmp_path / "again.pt"):
        state = torch.load(file, weights_only=True)["state"]
        assert {f"exp_avg/{name}" for name in state} == {key for key in expected if key.startswith("exp_avg/")}
        for name, values in state.items():
            assert all(torch.equal(value, expected[f"{slot}/{name}"].to(value.dtype)) for slot, value in values.items())
