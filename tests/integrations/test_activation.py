"""Each library's hooks go in when the program imports it, in any order. Each case needs an interpreter of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRELUDE = """
import sys
import unified_ckpt

def imported():
    return [name for name in ("torch", "deepspeed", "transformers", "accelerate") if name in sys.modules]

def hooked():
    import accelerate, deepspeed, inspect, transformers

    return [
        hasattr(deepspeed.DeepSpeedEngine, "save_unified"),
        hasattr(accelerate.Accelerator.save_state, "__wrapped__"),
        "unified_checkpoint" in inspect.signature(transformers.TrainingArguments).parameters,
        hasattr(transformers.Trainer._save_checkpoint, "__wrapped__"),
    ]
"""


def run(program):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", PRELUDE + program], env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "cannot hook" not in done.stderr
    return done.stdout


def test_enable_imports_no_library_and_not_torch():
    run("unified_ckpt.enable(); assert imported() == [], imported()")


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        "import deepspeed.runtime.zero.stage3",
        "from accelerate.utils import set_seed",
        "from transformers import Seq2SeqTrainer",
        "import peft",
        # One of our own modules is half imported when the library's import ends.
        "import unified_ckpt.adapters.deepspeed, unified_ckpt.integrations.trainer.releases",
    ],
)
def test_all_hooks_go_in_whichever_import_comes_first(statement):
    run(f"unified_ckpt.enable()\n{statement}\nassert all(hooked()), hooked()")


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["import deepspeed", "import accelerate", "from transformers import Trainer"])
def test_importing_one_library_imports_no_other_through_us(statement):
    report = f"{statement}\nprint(imported())"
    assert run("unified_ckpt.enable()\n" + report).splitlines()[-1] == run(report).splitlines()[-1]


@pytest.mark.slow
def test_disable_cancels_what_is_pending_and_enable_hooks_at_once_what_is_imported():
    run("""
unified_ckpt.enable()
import accelerate
unified_ckpt.disable()
assert not any(hooked()), hooked()
unified_ckpt.enable()
unified_ckpt.enable()
assert all(hooked()), hooked()
unified_ckpt.disable()
assert not any(hooked()), hooked()
""")
