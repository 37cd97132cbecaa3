"""The files of a checkpoint that a user opens, as values that can be compared."""

import fnmatch
import json

import torch
from safetensors.torch import load_file

# Optimizer, scheduler and generator state, and each backend's own copy of the weights. These alone may differ.
STOCK_STATE = (
    "optimizer.pt",
    "optimizer.bin",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
    "pytorch_model_fsdp*",
    "global_step*",
    "latest",
    "zero_to_*.py",
)


def of_run(folder, after, unread=()):
    """{step: {file: contents}} of the checkpoints past a step. Files that match `unread` are only listed."""
    steps = {int(path.name.removeprefix("checkpoint-")): path for path in folder.glob("checkpoint-*")}
    return {step: _of_checkpoint(path, folder, unread) for step, path in steps.items() if step > after}


def _of_checkpoint(checkpoint, run_folder, unread):
    found = {}
    for path in checkpoint.rglob("*"):
        name = path.relative_to(checkpoint).as_posix()
        if path.is_file() and not _matches(name, STOCK_STATE):
            found[name] = "present" if _matches(name, unread) else _contents(path, run_folder)
    return found


def _matches(name, patterns):
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _contents(path, run_folder):
    if path.name.endswith("model.safetensors"):
        return {name: _tensor(tensor) for name, tensor in load_file(path).items()}
    if path.suffix == ".json":
        return _without_chance(json.loads(path.read_text().replace(str(run_folder), "RUN")))
    if path.suffix == ".md":
        return path.read_text()
    return "present"  # training_args.bin records the switch itself


def _tensor(tensor):
    return str(tensor.dtype), tuple(tensor.shape), tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def _without_chance(value):
    """Without timings, and with the lists that come from sets in order."""
    if isinstance(value, dict):
        timed = ("_runtime", "_per_second", "_time")
        return {key: _without_chance(item) for key, item in value.items() if not key.endswith(timed)}
    if isinstance(value, list):
        return sorted(value) if all(isinstance(item, str) for item in value) else list(map(_without_chance, value))
    return value


def differences(got, expected):
    """Every file of `expected` must be there with the same contents. Further files are ours."""
    found = []
    for step in expected:
        if step not in got:
            found.append(f"checkpoint-{step} is missing")
            continue
        for name, contents in expected[step].items():
            ours = got[step].get(name)
            if ours is None:
                found.append(f"checkpoint-{step}/{name} is missing")
            elif ours != contents:
                found.append(f"checkpoint-{step}/{name} differs{_where(ours, contents)}")
    return found


def _where(got, expected):
    if not isinstance(expected, dict):
        return ""
    keys = [key for key in {**expected, **got} if got.get(key) != expected.get(key)]
    return " in " + ", ".join(keys[:4])
