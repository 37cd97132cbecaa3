"""What is shipped: it declares what it imports, and it works far from the checkout."""

import ast
import configparser
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import unified_ckpt

ROOT = Path(__file__).parents[2]
# Imported only for a model that is PEFT's, or for a checkpoint that it wrote.
THE_USERS_OWN = {"peft"}


def declared():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    return [Requirement(line) for line in config["options"]["install_requires"].strip().splitlines()]


def test_every_import_is_a_declared_dependency():
    imported = set()
    for file in (ROOT / "unified_ckpt").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    others = imported - sys.stdlib_module_names - THE_USERS_OWN - {"unified_ckpt"}
    # Each of them has the name of its module.
    assert set(map(canonicalize_name, others)) == {canonicalize_name(needed.name) for needed in declared()}


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, text=True, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip can be given, made from a copy of the checkout."""
    clone, dist = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("dist")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    for words in ("init", "add .", "-c user.name=test -c user.email= commit --no-gpg-sign -m copy"):
        run("git", *words.split(), cwd=clone)
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", dist, cwd=clone)
    return {
        "wheel": next(dist.glob("*.whl")),
        "sdist": next(dist.glob("*.tar.gz")),
        "git": f"git+{clone.as_uri()}",
        "editable": f"--editable={clone}",
    }


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory):
    """Links to what the declared dependencies bring, and nothing else of this environment: a quick way to have them."""
    folder, waiting, seen = tmp_path_factory.mktemp("dependencies"), declared(), set()
    while waiting:
        needed = waiting.pop()
        if (key := (canonicalize_name(needed.name), *sorted(needed.extras))) not in seen:
            seen.add(key)
            installed = metadata.distribution(needed.name)
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__", *os.listdir(folder)}:
                (folder / top).symlink_to(installed.locate_file(top))
            for further in map(Requirement, installed.requires or ()):
                if not further.marker or any(further.marker.evaluate({"extra": e}) for e in ("", *needed.extras)):
                    waiting.append(further)
    return folder


@pytest.mark.slow
def test_the_wheel_holds_the_package_and_nothing_else(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        names = set(wheel.namelist())
        described = message_from_bytes(wheel.read(next(name for name in names if name.endswith("/METADATA"))))
    modules = {str(file.relative_to(ROOT)) for file in (ROOT / "unified_ckpt").rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == modules | {
        "unified_ckpt/py.typed",
        "unified_ckpt.pth",
    }
    needs = [Requirement(line) for line in described.get_all("Requires-Dist")]
    for extra, client in {"s3": "s3fs", "oss": "s3fs", "gs": "gcsfs"}.items():
        assert client in {needed.name for needed in needs if needed.marker and needed.marker.evaluate({"extra": extra})}


def pip(home, *words):
    # A value that stops a training program must mean nothing to pip, or to the builds that it starts.
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", *words, cwd=home, UNIFIED_CHECKPOINT="ture")


def install(source, home, dependencies):
    """Into a new environment, whose folder of packages is returned."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # Python reads this after our hook, as it reads the system's packages after those of `pip install --user`.
    (packages / "z_dependencies.pth").write_text(f"{dependencies}\n")
    pip(home, "install", source)
    return packages


def check_the_variable_and_uninstall(home, packages):
    python = home / "bin/python"
    ours = "import sys; print([name for name in sys.modules if name.split('.')[0] == 'unified_ckpt'])"
    assert run(python, "-c", ours, cwd=home) == "[]\n"
    hooked = "import accelerate; print(accelerate.Accelerator(unified_checkpoint=True).device)"
    assert run(python, "-c", hooked, cwd=home, UNIFIED_CHECKPOINT="1", ACCELERATE_USE_CPU="1") == "cpu\n"
    pip(home, "uninstall", "--yes", "unified_ckpt")
    assert [file.name for file in packages.iterdir() if file.name != "__pycache__"] == ["z_dependencies.pth"]


@pytest.mark.slow
def test_the_variable_works_in_an_editable_install(sources, dependencies, tmp_path):
    check_the_variable_and_uninstall(tmp_path, install(sources["editable"], tmp_path, dependencies))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_trains_resumes_and_exports(kind, sources, dependencies, tmp_path):
    home = tmp_path / "environment"
    packages = install(sources[kind], home, dependencies)
    assert (packages / "unified_ckpt/py.typed").exists()
    run(home / "bin/python", shutil.copy(ROOT / "tests/scripts/installed.py", tmp_path), cwd=tmp_path)
    run(home / "bin/unified-ckpt", "export", "resumed", "--optimizer", "optimizer.pt", cwd=tmp_path)
    exported, resumed, unbroken = (torch.load(tmp_path / f"{name}.pt") for name in ("optimizer", "resumed", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-6)
    torch.testing.assert_close({n: slots["exp_avg"] for n, slots in exported["state"].items()}, resumed, rtol=0, atol=0)
    assert unified_ckpt.open(tmp_path / "resumed").world_size == 1
    check_the_variable_and_uninstall(home, packages)
