"""The flat buffers of DeepSpeed's optimizer wrappers, cut back into parameters."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from unified_ckpt.conventions import sections
from unified_ckpt.errors import UnsupportedError, some
from unified_ckpt.geometry import Shape
from unified_ckpt.importers.deepspeed import experts
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.naming import Groups, name_state
from unified_ckpt.importers.toolkit.pickles import fields
from unified_ckpt.importers.toolkit.state import Named, Places, is_opaque, same_start

Shapes = dict[str, Shape]
# By file name, in rank order: the wrapper's state dict, or a part of it.
ByFile = dict[str, Any]
MASTERS = "single_partition_of_fp32_groups"
_SAMPLED_PARAMETERS = 5  # of each rank's slice of a group


def stage_of(wrapper: dict[str, Any]) -> int:
    stage = wrapper.get("zero_stage", 1)  # BF16_Optimizer shards as stage 1 does
    return int(getattr(stage, "args", [stage])[0])


def counts(wrapper: dict[str, Any]) -> list[int]:
    """Over how many ranks each group is cut."""
    count = wrapper.get("partition_count", 1)
    return count if isinstance(count, list) else [count]


def read_wrappers(source: Imported, files: list[str]) -> ByFile:
    return {file: saved["optimizer_state_dict"] for file, saved in zip(files, source.load_all(files))}


def read_stage12(source: Imported, named: Named, model: dict[str, Any], wrappers: ByFile) -> None:
    """A group is its parameters end to end, cut into one slice a rank."""
    inner = {file: _torch_form(wrapper) for file, wrapper in wrappers.items()}
    source.require_same("the groups' settings", {file: state["param_groups"] for file, state in inner.items()})
    first = _first(wrappers)
    named.groups = []
    # For each file and some of its parameters: whether the master is the model file's weight.
    agreed: dict[str, dict[str, bool]] = {}
    for number, (shapes, group) in enumerate(zip(model["param_shapes"], _first(inner)["param_groups"], strict=True)):
        ranks = first["partition_count"][number] if isinstance(first["partition_count"], list) else len(wrappers)
        starts = _starts(shapes, first, number)
        places = {name: (starts[name], shapes[name]) for name in _unshuffled(list(shapes), ranks, model)}
        names = []
        for expert_rank, files in enumerate(experts.files_by_expert_rank(list(wrappers), ranks, model)):
            held = experts.renumbered(named, places, expert_rank, len(wrappers) // ranks)
            masters = {file: wrappers[file][MASTERS][number] for file in files}
            states = {file: dict(inner[file]["state"].get(number, {})) for file in files}
            _read_group(source, named, held, masters, states, agreed, bool(group.get("use_muon")))
            names += list(held)
        named.groups.append({**group, "params": names})
    # A few weights may have been edited in place, which never reaches their masters.
    if stale := source.comm.union([file for file, same in agreed.items() if sum(same.values()) < len(same) / 2]):
        raise source.mixed(
            f"the masters in {some(stale)} are not the weights in the model file. If the weights were swapped on "
            "purpose before the save, load with DeepSpeed's own loader."
        )


def _starts(shapes: Shapes, wrapper: dict[str, Any], group: int) -> dict[str, int]:
    """Where each parameter begins in its flat group."""
    paddings = wrapper.get("param_alignment_paddings")
    gaps = paddings[group] if paddings else [0] * len(shapes)
    sizes = (math.prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True))
    return dict(zip(shapes, itertools.accumulate(sizes, initial=0)))


def _read_group(
    source: Imported, named: Named, held: Places, masters: ByFile, states: ByFile, agreed: ByFile, muon: bool
) -> None:
    starts = {name: start for name, (start, _) in held.items()}
    shapes = {name: held[name][1] for name in sorted(held, key=lambda name: starts[name])}
    for file, name, same in _samples(source, named, shapes, starts, masters):
        agreed.setdefault(file, {})[name] = same
    momenta = _whole_momenta(shapes, starts, masters, states) if muon else {}

    def cut(flats: list[Lazy]) -> dict[str, Lazy]:
        flat = lazy.joined(flats)
        return {name: flat.take(starts[name], shape) for name, shape in shapes.items()}

    _take_flat(source, named, masters, states, cut)
    for name, momentum in momenta.items():
        named.state[name]["momentum_buffer"] = momentum


def read_stage3(source: Imported, named: Named, model: dict[str, Any], wrappers: ByFile) -> None:
    """Each parameter is cut on its own, and a rank's pieces lie end to end in its sub group."""
    inner = {file: wrapper["optimizer_state_dict"] for file, wrapper in wrappers.items()}
    source.require_same("the groups' settings", {file: state["param_groups"] for file, state in inner.items()})
    files = list(wrappers)
    # AutoEP's experts are cut over only the ranks that hold the same ones, which each file records.
    recorded = [wrapper.get("ds_zero_partition_groups") for wrapper in wrappers.values()]
    members: list[list[str]] = []
    for number, shapes in enumerate(model["param_shapes"]):
        rank_groups = [tuple(own[number]["partition_ranks"] if own else range(len(files))) for own in recorded]
        holds_experts = bool(recorded[0]) and "autoep_expert" in recorded[0][number]["families"]
        members.append([])
        for place, ranks in enumerate(dict.fromkeys(rank_groups)):
            masters = {files[rank]: wrappers[files[rank]]["fp32_flat_groups"][number] for rank in ranks}
            states = {file: inner[file]["state"].get(number, {}) for file in masters}
            members[-1] += _read_sub_group(source, named, shapes, masters, states, place if holds_experts else None)
    named.groups = stage3_groups(_first(inner)["param_groups"], members)
    stateful = {bool(named.state.get(name) or named.cut_state.get(name)) for names in members for name in names}
    if len(stateful) > 1:
        named.groups = None
        source.lacks_optimizer = (
            "Some sub groups have no optimizer state. With partial offload, DeepSpeed before 0.20.3 did not save "
            "the state of those that stayed on the device."
        )


def _read_sub_group(
    source: Imported, named: Named, shapes: Shapes, masters: ByFile, states: ByFile, expert_rank: int | None
) -> list[str]:
    pieces = [-(-math.prod(shape) // len(masters)) for shape in shapes.values()]
    if odd := [file for file, master in masters.items() if master.numel != sum(pieces)]:
        raise source.mixed(
            f"a sub group should have {sum(pieces):,} elements on each rank, "
            f"and has {masters[odd[0]].numel:,} in {odd[0]}."
        )

    def cut(flats: list[Lazy]) -> dict[str, Lazy]:
        places = zip(shapes.items(), itertools.accumulate(pieces, initial=0), pieces)
        wholes = {name: lazy.striped(flats, start, piece, shape) for (name, shape), start, piece in places}
        if expert_rank is None:
            return wholes
        return {
            f"{name}.{expert_rank * stack.shape[0] + n}": stack.narrow(0, n, 1).reshape(stack.shape[1:])
            for name, stack in wholes.items()
            for n in range(stack.shape[0])
        }

    _take_flat(source, named, masters, states, cut)
    return list(cut(list(masters.values())))


def stage3_groups(groups: list[dict[str, Any]], param_shapes: Sequence[Iterable[str]]) -> list[dict[str, Any]]:
    if sorted(number for group in groups for number in group["params"]) != list(range(len(param_shapes))):
        raise ValueError("the parameter groups do not list each sub group once")
    return [{**group, "params": [n for number in group["params"] for n in param_shapes[number]]} for group in groups]


def read_stage0(source: Imported, named: Named, wrapper: dict[str, Any], live: Groups | None) -> bool:
    """Whole state with no names. Returns whether they could be worked out."""
    saved = wrapper.get("optimizer_state_dict", wrapper)
    if "fp32_groups_flat" in wrapper:
        return _read_fused(source, named, wrapper["fp32_groups_flat"], saved)
    if "param_groups" not in saved:
        raise UnsupportedError(f"{source.path} holds one rank's share only of a sharded optimizer, or an unknown one.")
    masters = wrapper.get("fp32_groups")
    if not name_state(named, saved, live, masters):
        return False
    for number, group in enumerate(named.groups or []):
        for place, name in enumerate(group["params"]):
            named.set_master(name, masters[number][place] if masters else named.weights[name].tensor)
    return True


def _read_fused(source: Imported, named: Named, masters: list[Lazy], saved: dict[str, Any]) -> bool:
    """FP16_Optimizer's weights are views of one buffer a group, so their offsets give the order."""
    buffers: dict[Any, dict[str, Lazy]] = {}
    for name, weight in sorted(named.weights.items(), key=lambda item: item[1].tensor.offset):
        buffers.setdefault(weight.tensor.elements, {})[name] = weight.tensor
    matches = [[views for views in buffers.values() if _is_master_of(master, views)] for master in masters]
    if any(len(found) != 1 for found in matches):
        return False
    named.groups = []
    for number, ((views,), group) in enumerate(zip(matches, saved["param_groups"], strict=True)):

        def cut(flats: list[Lazy], views: dict[str, Lazy] = views) -> dict[str, Lazy]:
            return {name: flats[0].take(view.offset, view.shape) for name, view in views.items()}

        _take_flat(source, named, {"": masters[number]}, {"": saved["state"].get(number, {})}, cut)
        named.groups.append({**group, "params": list(views)})
    return True


def _is_master_of(master: Lazy, views: dict[str, Lazy]) -> bool:
    if sum(view.numel for view in views.values()) != master.numel:
        return False
    return any(same_start(master.take(view.offset, view.shape), view) for view in views.values())


def loss_scale(wrapper: dict[str, Any]) -> dict[str, Any]:
    """The section by its name, if the scale is dynamic. ZeRO pickles its scaler, and stage 0 saves its numbers."""
    scaler = fields(wrapper.get("loss_scaler", wrapper))
    return {sections.LOSS_SCALE: sections.loss_scale_of_deepspeed(scaler)} if "scale_window" in scaler else {}


def _take_flat(
    source: Imported, named: Named, masters: ByFile, states: ByFile, cut: Callable[[list[Lazy]], dict[str, Lazy]]
) -> None:
    """The masters and the state of one flat tensor, whose slices `cut` turns into parameters."""
    wholes = cut(list(masters.values()))
    for name, master in wholes.items():
        named.set_master(name, master)
    first = _first(states)
    source.require_same("the step", {file: state.get("step") for file, state in states.items()})
    source.require_same("the optimizer's state", {file: sorted(state) for file, state in states.items()})
    flat = [
        slot for slot, value in first.items() if isinstance(value, Lazy) and len(value.shape) == 1 and slot != "step"
    ]
    too_short = any(states[file][slot].numel < master.numel for file, master in masters.items() for slot in flat)
    if too_short or is_opaque(first, first[flat[0]].shape if flat else None):
        named.cut_state |= dict.fromkeys(wholes, sorted(first))
        return
    moments = {slot: cut([state[slot] for state in states.values()]) for slot in flat}
    for name in wholes:
        named.state[name] = {slot: moments[slot][name] if slot in flat else value for slot, value in first.items()}


def _samples(
    source: Imported, named: Named, shapes: Shapes, starts: dict[str, int], masters: ByFile
) -> Iterator[tuple[str, str, bool]]:
    """For a few parameters of each file, whether the master cast down is the model file's weight.

    The files carry no other mark of their save.
    """
    ends = list(itertools.accumulate(master.numel for master in masters.values()))
    needed = max((starts[name] + math.prod(shape) for name, shape in shapes.items()), default=0)
    if needed > ends[-1]:
        raise source.mixed(
            f"the model file lists a group of {needed:,} elements, and the optimizer files hold {ends[-1]:,}."
        )
    weights = {name: named.weights[name].tensor for name in shapes if name in named.weights}
    for (file, master), end in list(zip(masters.items(), ends))[source.comm.rank :: source.comm.size]:
        origin = end - master.numel
        spans = {
            name: range(max(starts[name], origin), min(starts[name] + weight.numel, end))
            for name, weight in weights.items()
        }
        for name in heapq.nlargest(_SAMPLED_PARAMETERS, spans, key=lambda name: len(spans[name])):
            if span := spans[name]:
                weight = weights[name].flat().narrow(0, span.start - starts[name], len(span))
                yield file, name, same_start(master.narrow(0, span.start - origin, len(span)), weight)


def _whole_momenta(shapes: Shapes, starts: dict[str, int], masters: ByFile, states: ByFile) -> dict[str, Lazy]:
    """Without offload, Muon's buffer holds the whole of each parameter that touches the rank's slice."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    momenta, origin = {}, 0
    for file, master in masters.items():
        buffer, used = states[file].get("momentum_buffer"), 0
        end = origin + master.numel
        if master.numel:
            touching = [name for name in shapes if starts[name] < end and origin < starts[name] + sizes[name]]
            if buffer is None or buffer.numel != sum(sizes[name] for name in touching):
                return {}
            for name in touching:
                momenta[name] = buffer.take(used, shapes[name])
                used += sizes[name]
        origin = end
    for state in states.values():
        state.pop("momentum_buffer", None)
    return momenta


def _torch_form(wrapper: dict[str, Any]) -> dict[str, Any]:
    state = wrapper["base_optimizer_state"]
    if not isinstance(state, list):
        return state
    # With elastic_checkpoint, the groups' settings are not saved.
    step = {"step": wrapper["base_optimizer_state_step"]} if wrapper.get("base_optimizer_state_step") else {}
    return {"state": dict(enumerate(state)), "param_groups": [dict(step) for _ in state]}


def _unshuffled(names: list[str], ranks: int, model: dict[str, Any]) -> list[str]:
    """round_robin_gradients lists positions 0, W, 2W, ... and then 1, W+1, ..."""
    positions = [position for rank in range(ranks) for position in range(rank, len(names), ranks)]
    original = [name for _, name in sorted(zip(positions, names))]
    if isinstance(config := model.get("ds_config"), dict):
        return original if fields(config.get("zero_optimization")).get("round_robin_gradients") else names
    # The config was given as a path.
    members = set(names)
    return original if original == [name for name in model["module"] or () if name in members] else names


def _first(by_file: ByFile) -> Any:
    return next(iter(by_file.values()))
