"""A virtual environment for each framework, with its own pins and with this checkout installed.

torch is a link to this environment's, since pip would fetch CUDA's, which is gigabytes. So is DeepSpeed, unless the
framework pins it.
"""

import fcntl
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.launchers import ROOT

REQUIREMENTS = Path(__file__).with_name("requirements")
HOMES = ROOT / ".venv" / "frameworks"
# Each library that may be linked, with its launcher.
LAUNCHERS = {"torch": "torchrun", "deepspeed": "deepspeed"}
# For GPUs, for other kinds of data, or for a web page.
LEFT_OUT = ("torchaudio", "torchvision", "triton", "gradio", "flash-attn", "xformers", "flash-linear-attention")
# Modules of those that a framework imports at its start and does not use here, with the names that it takes from each.
EMPTY_MODULES = {
    "llamafactory": {"torchaudio.py": []},
    "openrlhf": {
        "flash_attn/bert_padding.py": ["index_first_axis", "pad_input", "rearrange", "unpad_input"],
        "flash_attn/utils/distributed.py": ["all_gather"],
    },
}


def programs_of(framework):
    """The environment's folder of programs. It is made on first use, and again when its requirements change."""
    home = HOMES / framework
    pins = (REQUIREMENTS / f"{framework}.txt").read_text().split()
    wanted = "\n".join(
        [*pins, sys.prefix, *map(metadata.version, LAUNCHERS), *_needs(metadata.requires("unified_ckpt"))]
    )
    stamp = home / "installed.txt"
    HOMES.mkdir(parents=True, exist_ok=True)
    with open(HOMES / f"{framework}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            _install(home, pins)
            stamp.write_text(wanted)
    return home / "bin"


def _install(home, pins):
    venv.create(home, symlinks=True, clear=True)
    (packages,) = home.glob("lib/*/site-packages")
    linked = [name for name in LAUNCHERS if name not in {Requirement(pin).name for pin in pins}]
    (home / "excluded.txt").write_text("\n".join([*linked, *LEFT_OUT]))
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", home / "bin/python"]
    if home.name == "axolotl":
        # It asks for Python 3.12, which the linked torch may not be built for, and is pure Python that runs on 3.11.
        subprocess.run([*install, "--no-deps", "--python-version=3.12", pins[0]], check=True)
        (axolotl,) = metadata.distributions(name="axolotl", path=[str(packages)])
        pins = [*pins[1:], *_needs(axolotl.requires)]
    needs_of_linked = [need for name in linked for need in _needs(metadata.requires(name))]
    subprocess.run([*install, "--excludes", home / "excluded.txt", *pins, *needs_of_linked, "-e", ROOT], check=True)
    for name in linked:
        _link(metadata.distribution(name), packages)
        _copy_program(Path(sys.executable).with_name(LAUNCHERS[name]), home / "bin")
    for file, names in EMPTY_MODULES.get(home.name, {}).items():
        (packages / file).parent.mkdir(parents=True, exist_ok=True)
        (packages / file).write_text("".join(f"{name} = None\n" for name in names))


def _needs(requirements):
    """Without those of extras, or of other systems."""
    return [str(need) for need in map(Requirement, requirements) if not need.marker or need.marker.evaluate()]


def _link(distribution, packages):
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        (packages / top).symlink_to(distribution.locate_file(top))


def _copy_program(program, folder):
    """With the other environment's Python on its first line."""
    body = program.read_text().partition("\n")[2]
    (folder / program.name).write_text(f"#!{folder / 'python'}\n{body}")
    (folder / program.name).chmod(0o755)
