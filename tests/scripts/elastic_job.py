"""Runs the elastic example, and notes in $JOURNAL what each step saw. A step waits until the test allows it."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/elastic.py"
sys.path.insert(0, str(EXAMPLE.parent))

import common  # noqa: E402, F401  (it must come before DeepSpeed is imported)
from transformers import Trainer  # noqa: E402

JOURNAL = Path(os.environ["JOURNAL"])
stock_step, stock_log = Trainer.training_step, Trainer.log


def note(trainer, event, step, value):
    place = {"node": Path.cwd().name, "rank": trainer.args.process_index, "ranks": trainer.args.world_size}
    with JOURNAL.open("a") as file:
        file.write(json.dumps({"event": event, "step": step, "value": value, **place}) + "\n")


def training_step(trainer, model, inputs, *rest):
    assert type(model).__name__ == "DeepSpeedEngine"
    step = trainer.state.global_step + 1
    note(trainer, "samples", step, inputs["input_ids"].tolist())
    while Path(f"{JOURNAL}-hold-{step}").exists():
        time.sleep(0.05)
    return stock_step(trainer, model, inputs, *rest)


def log(trainer, logs, *rest):
    if "loss" in logs and trainer.is_world_process_zero():
        note(trainer, "loss", trainer.state.global_step, logs["loss"])
    return stock_log(trainer, logs, *rest)


Trainer.training_step, Trainer.log = training_step, log
runpy.run_path(str(EXAMPLE), run_name="__main__")
