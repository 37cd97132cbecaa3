"""Each rank's random generators."""

from __future__ import annotations

import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from unified_ckpt.fragment import STATE, Key
from unified_ckpt.source import Match


def capture(device: torch.device, further: Sequence[torch.device]) -> dict[str, Any]:
    """`device` is the one that the rank trains on, and `further` are its others, as under a `device_map`."""
    states = {"rng/python": random.getstate(), "rng/numpy": np.random.get_state(), "rng/cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[f"rng/{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    for name, other in _further_sections(further).items():
        states[name] = torch.get_device_module(other).get_rng_state(other)
    return states


def set_all(saved: Mapping[str, Any], device: torch.device, further: Sequence[torch.device]) -> None:
    """From a rank's own `capture`."""
    devices = {f"rng/{kind}": device for kind in ("python", "numpy", "cpu", device.type)} | _further_sections(further)
    for name in devices.keys() & saved.keys():
        _set(name.removeprefix("rng/").partition("+")[0], saved[name], devices[name])


def unequal(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The generators that differ between two captures."""

    def fields(state: Any) -> tuple[Any, ...]:
        return state if isinstance(state, tuple) else (state,)

    return [name for name in one if not all(map(np.array_equal, fields(one[name]), fields(other.get(name))))]


def restore(
    match: Match, device: torch.device, further: Sequence[torch.device], stream: int, differed: Collection[str] = ()
) -> None:
    """Exact on the same ranks. On others, each `stream` gets generators of its own, seeded from the checkpoint.

    Ranks that must draw alike, such as those of one tensor-parallel group, give the same `stream`.
    Generators that were equal on all ranks stay equal, since scripts rely on that to shuffle alike. The one of the
    training device never does, as it draws the dropout masks. `differed` adds to those that the checkpoint says did.
    """
    saved = {name: state for name, state in match.states.items() if name.startswith("rng/")}
    if not saved:
        return
    for name, other in _further_sections(further).items():
        if match.same_ranks and name in saved:
            _set(other.type, saved[name], other)
    # New seeds depend on these, so that two resumes from different steps do not draw the same numbers.
    history = b"".join(state.numpy().tobytes() for state in saved.values() if isinstance(state, torch.Tensor))
    history += repr(match.source.catalog.step).encode()
    for kind in dict.fromkeys(["python", "numpy", "cpu", device.type]):
        name = f"rng/{kind}"
        equal_on_all = kind != device.type and Key(name, STATE) not in match.source.varies and name not in differed
        if name in saved and (match.same_ranks or equal_on_all):
            _set(kind, saved[name], device)
        else:
            _seed(kind, xxhash.xxh32_intdigest(history + f"{name} {stream}".encode()), device)


def _further_sections(further: Sequence[torch.device]) -> dict[str, torch.device]:
    return {f"rng/{device.type}+{number}": device for number, device in enumerate(further, 1)}


def _set(kind: str, state: Any, device: torch.device) -> None:
    if kind == "python":
        random.setstate(state)
    elif kind == "numpy":
        np.random.set_state(state)
    elif kind == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _seed(kind: str, seed: int, device: torch.device) -> None:
    if kind == "python":
        random.seed(seed)
    elif kind == "numpy":
        np.random.seed(seed)
    elif kind == "cpu":
        state = torch.Generator().manual_seed(seed).get_state()
        # The first 8 bytes are what torch.initial_seed() reports. Samplers shuffle by it, so it must not change.
        state[:8] = torch.get_rng_state()[:8]
        torch.set_rng_state(state)
    else:
        _set(kind, torch.Generator(device).manual_seed(seed).get_state(), device)
