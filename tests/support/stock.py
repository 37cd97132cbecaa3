"""Checkpoints that stock DeepSpeed writes, and the command line."""

import hashlib
import json
from pathlib import Path

import torch
from typer.testing import CliRunner

import unified_ckpt
from tests.support import models
from tests.support.engines import Run, make_engine, train
from tests.support.oracle import engine_state
from tests.support.ranks import run_ranks
from unified_ckpt.cli.app import app

SAMPLES = Path(__file__).parents[1] / "samples"


def stock_run(layout, folder, make_model=models.Odd, steps=3, save=(), **engine_options):
    def work():
        engine = make_engine(layout, make_model, seed=1, **engine_options)
        train(engine, range(steps))
        engine.save_checkpoint(folder, **dict(save))
        return Run(engine_state(engine), train(engine, range(3, 6)), engine_state(engine))

    run = run_ranks(layout.world, work)[0]
    assert list(Path(folder).glob("*/*model_states.pt"))
    return run


def command(*args, code=0):
    """What `unified-ckpt` prints, on both streams."""
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def report(*args, code=0):
    result = CliRunner().invoke(app, [*map(str, args), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def opened_state(path):
    """A checkpoint in the oracles' form."""
    checkpoint = unified_ckpt.open(path)
    state = {
        f"weight/{name}": checkpoint.weights[name] for name in checkpoint.weights if name not in checkpoint.aliases
    }
    for name, slots in checkpoint.optimizer_state.items():
        state |= {f"{slot}/{name}": torch.as_tensor(value) for slot, value in slots.items()}
    return state


def fingerprint(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).rglob("*") if path.is_file()}


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * at) if isinstance(at, float) else data.index(at)] ^= 1
    path.write_bytes(data)
