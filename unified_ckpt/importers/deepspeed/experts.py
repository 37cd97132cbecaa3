"""Stock DeepSpeed's `MoE` and AutoEP layers: their files, their ranks and their names."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from unified_ckpt.errors import CorruptCheckpointError, UnsupportedError, some
from unified_ckpt.geometry import Shape
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.pickles import fields
from unified_ckpt.importers.toolkit.state import Named, Places

# For each of the model's stacked tensors: for each expert, the saved tensors that lie end to end in it.
Stacks = dict[str, list[list[str]]]
# What models that keep their experts apart call the gate, down and up projections.
_PROJECTIONS = (("gate_proj", "down_proj", "up_proj"), ("w1", "w2", "w3"))


def read_files(source: Imported, model: dict[str, Any], mp_rank: int) -> dict[str, Any]:
    """Under their global numbers. AutoEP's stacks are one entry an expert."""
    expert_counts = [layer["num_experts"] for layer in model.get("ds_autoep_layers") or ()] or model["num_experts"]
    files = [
        f"layer_{layer}_expert_{expert}_mp_rank_{mp_rank:02d}_model_states.pt"
        for layer, count in enumerate(expert_counts)
        for expert in range(count)
    ]
    return {name: value for state in source.load_all(files) for name, value in state.items()}


def files_by_expert_rank(files: list[str], count: int, model: dict[str, Any]) -> list[list[str]]:
    """For each expert-parallel rank, the `count` files that share its group. Dense groups have one such rank."""
    size = len(files) // count
    if fields(model["ds_config"]).get("use_data_before_expert_parallelism"):
        return [files[place * count : (place + 1) * count] for place in range(size)]
    return [files[place::size] for place in range(size)]


def renumbered(named: Named, held: Places, place: int, size: int) -> Places:
    """What the expert-parallel rank `place` of `size` holds, under the experts' global numbers.

    Every rank numbers its experts from 0, and AutoEP stacks them.
    """
    found: Places = {}
    for name, (start, shape) in held.items():
        if f"{name}.0" in named.weights:
            first, each = place * shape[0], math.prod(shape[1:])
            found |= {f"{name}.{first + n}": (start + n * each, tuple(shape[1:])) for n in range(shape[0])}
        elif size > 1 and (match := re.fullmatch(r"(.*\.deepspeed_experts\.)(\d+)(\..*)", name)):
            total = next(n for n in itertools.count() if f"{match[1]}{n}{match[3]}" not in named.weights)
            found[f"{match[1]}{place * total // size + int(match[2])}{match[3]}"] = start, shape
        elif size > 1:
            raise UnsupportedError(f"{name} is in a group of experts, and is neither MoE's nor AutoEP's.")
        else:
            found[name] = start, shape
    return found


def restore_autoep(source: Imported, named: Named, layers: Sequence[dict[str, Any]], live: dict[str, Shape]) -> Named:
    """Give AutoEP's experts and router the names and layout of the `live` model, or else those of Transformers."""
    renamed, stacks = _model_names(layers, named.weights, live)
    if lost := [old for rows in stacks.values() for row in rows for old in row if old not in named.weights]:
        raise CorruptCheckpointError(f"{source.path} lacks the experts {some(lost)}.")
    whole = replace(named, weights={}, state={}, cut_state={renamed.get(n, n): s for n, s in named.cut_state.items()})
    for old, weight in named.weights.items():
        if (new := renamed.get(old, old)) in whole.weights:
            continue
        state = dict(named.state.get(old, {}))
        if rows := stacks.get(new):
            for slot in [slot for slot, value in state.items() if getattr(value, "shape", ()) == weight.tensor.shape]:
                state[slot] = _stacked([[named.state[n][slot] for n in row] for row in rows], live.get(new))
            tensors = [[named.weights[n].tensor for n in row] for row in rows]
            weight = weight._replace(tensor=_stacked(tensors, live.get(new)))
        whole.weights[new], whole.state[new] = weight, state
    whole.aliases = {alias: name for alias, name in named.aliases.items() if name not in renamed}
    whole.groups = named.groups and [
        {**group, "params": list(dict.fromkeys(renamed.get(n, n) for n in group["params"]))} for group in named.groups
    ]
    return whole


def _model_names(
    layers: Sequence[dict[str, Any]], saved: Collection[str], live: Collection[str]
) -> tuple[dict[str, str], Stacks]:
    """The model's name for each saved tensor that has another, and which of those names are stacks."""
    renamed: dict[str, str] = {}
    stacks: Stacks = {}
    for layer in layers:
        prefix, experts = f"{layer['module_path']}.", range(layer["num_experts"])
        gate, down, up = ([f"{prefix}experts.w{n}.{expert}" for expert in experts] for n in (1, 2, 3))
        if apart := next((names for names in _PROJECTIONS if f"{prefix}experts.0.{names[0]}.weight" in live), None):
            for olds, new in zip((gate, down, up), apart):
                renamed |= {old: f"{prefix}experts.{expert}.{new}.weight" for expert, old in enumerate(olds)}
        else:
            stacks[f"{prefix}experts.gate_up_proj"] = [list(pair) for pair in zip(gate, up)]
            stacks[f"{prefix}experts.down_proj"] = [[name] for name in down]
        router = "router" if f"{prefix}router.weight" in live else "gate"
        for old in (name for name in saved if name.startswith((f"{prefix}router.", f"{prefix}gate."))):
            renamed[old] = f"{prefix}{router}.{old.rpartition('.')[2]}"
    return renamed | {old: new for new, rows in stacks.items() for row in rows for old in row}, stacks


def _stacked(experts: list[list[Lazy]], wanted: Shape | None) -> Lazy:
    stack = lazy.cat([matrix.reshape((1, *matrix.shape)) for matrix in map(lazy.cat, experts)])
    turned = stack.permute(0, 2, 1)
    return turned if stack.shape != wanted == turned.shape else stack
