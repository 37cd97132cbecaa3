"""A job's state as DeepSpeed's own getters and torch's own loader give it. No code that saves or loads runs here."""

from __future__ import annotations

import hashlib
import io
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

from unified_ckpt.errors import some

_MOMENTS = ("exp_avg", "exp_avg_sq")
# Names such as "exp_avg of layers.0.weight", each with a digest or a count.
State = dict[str, str]


def state_of_engine(engine: Any) -> State:
    """All ranks call. It holds one whole tensor at a time."""
    # The torch optimizer inside DeepSpeed's counts the steps of each flat shard.
    steps = {int(state["step"]) for state in engine.optimizer.optimizer.state.values()}
    found = {"global_steps": str(engine.global_steps)}
    for name, param in engine.module.named_parameters():
        # ZeRO-3 keeps small parameters whole between steps, and the end of this block would release them.
        with deepspeed.zero.GatheredParameters([param], enabled=param.numel() == 0):
            found[f"value of {name}"] = _digest(param)
        found[f"master of {name}"] = _digest(safe_get_full_fp32_param(param))
        found[f"step of {name}"] = some(sorted(steps))
        for moment in _MOMENTS:
            found[f"{moment} of {name}"] = _digest(safe_get_full_optimizer_state(param, moment))
    return found


def state_of_optimizer_file(data: bytes) -> State:
    found = {}
    for name, state in torch.load(io.BytesIO(data), weights_only=True)["state"].items():
        found[f"step of {name}"] = str(int(state["step"]))
        found |= {f"{moment} of {name}": _digest(state[moment]) for moment in _MOMENTS}
    return found


def optimizer_part(state: State) -> State:
    return {name: value for name, value in state.items() if name.split()[0] in ("step", *_MOMENTS)}


def differences(found: State, expected: State) -> list[str]:
    """A problem, unless the two are equal bit for bit."""
    wrong = [name for name in expected | found if found.get(name) != expected.get(name)]
    return [f"These are not as they were saved: {some(wrong)}."] if wrong else []


def _digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return f"{tuple(tensor.shape)} {hashlib.sha256(data.data).hexdigest()}"
