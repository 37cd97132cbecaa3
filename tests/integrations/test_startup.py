"""`UNIFIED_CHECKPOINT` alone, in new Python processes that never import the package themselves."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import unified_ckpt
from tests.support.launchers import ROOT, environment
from tests.support.ports import free_port
from unified_ckpt.options import from_deepspeed_config

MODULES = "import sys; print(*sorted({name.partition('.')[0] for name in sys.modules} - sys.stdlib_module_names))"
TRAINING = """
import sys, torch, accelerate
if "unified_ckpt" in sys.modules:
    import unified_ckpt.comm.roll_call
    unified_ckpt.comm.roll_call.WAIT_IF_JOINED = 1
accelerator = accelerate.Accelerator(cpu=True)
for _ in range(2):
    model = torch.nn.Linear(2, 2)
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.save_state("saved")
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment that has this checkout's hook and this environment's packages, however ours was installed."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "unified_ckpt.pth").symlink_to(ROOT / "unified_ckpt.pth")
    (packages / "z_packages.pth").write_text(f"{Path(pytest.__file__).parents[1]}\n")
    return home / "bin/python"


def start(python, code, value, cwd, **variables):
    variables = environment(**variables, **({} if value is None else {"UNIFIED_CHECKPOINT": value}))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([python, "-c", code], cwd=cwd, env=variables, text=True, **pipes)


def printed_by(process, status=0):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == status, printed
    return printed


@pytest.mark.parametrize("value, ours", [(None, []), ("", []), ("1", ["unified_ckpt"]), ("ture", ["unified_ckpt"])])
def test_python_starts_silently_and_imports_no_other_package(python, tmp_path, value, ours):
    printed = printed_by(start(python, MODULES, value, tmp_path, PYTHONPATH=str(ROOT)))
    assert printed.split() == ["__main__", *ours]


@pytest.mark.parametrize("value, hooked", [("1", True), (" Yes\r", True), ("ture", True), ("0", False), ("Off", False)])
def test_hooks_go_in_with_the_first_library_that_we_serve(python, tmp_path, value, hooked):
    (tmp_path / "torch.py").write_text("")
    code = "import sys, torch; print('unified_ckpt.integrations.activation' in sys.modules, 'pydantic' in sys.modules)"
    assert printed_by(start(python, code, value, tmp_path, PYTHONPATH=str(ROOT))) == f"{hooked} False\n"


def test_a_build_that_cannot_see_our_dependencies_still_imports_its_torch(python, tmp_path):
    (tmp_path / "torch.py").write_text("print('imported')")
    code = "import sys; sys.path[:] = [path for path in sys.path if 'site-packages' not in path]; import torch"
    printed = printed_by(start(python, code, "1", tmp_path, PYTHONPATH=str(ROOT)))
    assert "has no effect in this process: No module named 'wrapt'" in printed and "imported" in printed


@pytest.mark.parametrize(
    "value, advice",
    [("ture", "'true'"), ("flase", "'false'"), ('"1"', "'1'"), ("of", "'off'"), ("async_save", '{"async_save": ')],
)
def test_a_misspelt_value_is_refused_with_the_nearest_valid_one(monkeypatch, value, advice):
    monkeypatch.setenv("UNIFIED_CHECKPOINT", value)
    with pytest.raises(unified_ckpt.OptionError, match="UNIFIED_CHECKPOINT") as raised:
        from_deepspeed_config({})
    assert advice in str(raised.value)


def start_ranks(python, values, folder):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(values))}
    return [
        start(python, TRAINING, value, folder, RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1", **job)
        for rank, value in enumerate(values)
    ]


@pytest.mark.slow
def test_the_variable_alone_gives_our_checkpoints_and_says_so_once(python, tmp_path):
    printed = "".join(printed_by(rank) for rank in start_ranks(python, ["1", "TRUE"], tmp_path))
    assert printed.count("unified_ckpt is on") == 1
    assert unified_ckpt.open(tmp_path / "saved").world_size == 2


@pytest.mark.slow
def test_ranks_that_disagree_get_an_error(python, tmp_path):
    ranks = start_ranks(python, ["1", None, '{"async_save": true}'], tmp_path)
    try:
        found = 'set to 1 on rank 0; off or not set on rank 1; set to {"async_save":true} on rank 2'
        assert found in printed_by(ranks[0], status=1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


@pytest.mark.slow
def test_deepspeeds_launcher_takes_the_variable_to_other_nodes(python, tmp_path):
    """The node is this machine: `pdsh` runs the launcher's command in a shell with none of our variables."""
    options = {"async_save": True, "remote_dir": "s3://bucket/a b;$HOME"}
    report = f'{python} -c \'import os; print("arrived:", os.environ["UNIFIED_CHECKPOINT"])\''
    (tmp_path / "pdsh").write_text(
        f"#!{sys.executable}\nimport subprocess, sys\n"
        "exports = next(word for word in sys.argv if word.startswith('export '))\n"
        f"sys.exit(subprocess.run(['/bin/sh', '-c', exports + {report!r}], env={{}}).returncode)\n"
    )
    (tmp_path / "pdsh").chmod(0o755)
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\n")
    (tmp_path / ".deepspeed_env").write_text("UNIFIED_CHECKPOINT=0\n")
    words = ["--hostfile=hosts", "--force_multi", "--no_ssh_check", "--master_addr=127.0.0.1", "train.py"]
    code = f"from deepspeed.launcher.runner import main; main({words})"
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    printed = printed_by(start(python, code, json.dumps(options), tmp_path, PATH=path))
    assert json.loads(printed.partition("arrived:")[2]) == options
