"""Fitting saved optimizer state, which is by name, to the tensors that a live optimizer steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from unified_ckpt.adapters import optimizer_kinds as kinds
from unified_ckpt.adapters.optimizer_capture import Cuts, cut_name, names_of
from unified_ckpt.adapters.sharding import FlatParameter, local
from unified_ckpt.conventions import optimizers
from unified_ckpt.errors import some
from unified_ckpt.fragment import MOMENT, OPAQUE, Fragment, Key, OptimizerInfo
from unified_ckpt.geometry import Box
from unified_ckpt.source import Match


@dataclass
class _Plan:
    flat_param: FlatParameter
    scalars: dict[str, Any] = field(default_factory=dict)
    # For each kind of elementwise state, the key of one stored tensor of that kind.
    moments: dict[str, Key] = field(default_factory=dict)
    opaque_cut: str | None = None


class OptimizerRestore:
    def __init__(self, flat_params: Sequence[FlatParameter], cuts: Cuts, saved: OptimizerInfo, match: Match) -> None:
        self.saved, self.match, self.catalog = saved, match, match.source.catalog
        # Fatal whatever the request, and fatal only if it is strict.
        self.problems: list[str] = []
        self.misfits: list[str] = []
        self._moments, self._opaque = self.catalog.slots(MOMENT), self.catalog.slots(OPAQUE)
        self._group_of = saved.group_of()
        self._kind = kinds.kind_of(flat_params[0].optimizer) if flat_params else saved.kind
        self._same_kind = self._kind == saved.kind
        self._check_kind()
        self._check_trained(flat_params, cuts)
        members: dict[int, list[str]] = {}
        self._plans = []
        for flat_param in flat_params:
            names = [match.names[name] for name in names_of(flat_param, cuts) if name in match.names]
            members.setdefault(id(flat_param.group), []).extend(names)
            self._plans.append(self._plan(flat_param, names))
        first_flat_params = {id(flat_param.group): flat_param for flat_param in reversed(flat_params)}
        self._settings = [
            (flat_param.group, self._settings_for(flat_param, members[key]))
            for key, flat_param in first_flat_params.items()
        ]

    def begin(self) -> list[Fragment]:
        return [fragment for plan in self._plans for fragment in self._make_room(plan)]

    def finish(self) -> None:
        for plan in self._plans[:1]:
            state: dict[Any, Any] = plan.flat_param.optimizer.state
            for name in [key for key in state if isinstance(key, str)]:
                del state[name]
            state.update(self.saved.shared)
        # In place: schedulers and DeepSpeed's wrappers hold references to the groups.
        for group, settings in self._settings:
            for key, value in settings.items():
                if isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(torch.as_tensor(value))
                else:
                    group[key] = value.item() if key == "lr" and isinstance(value, torch.Tensor) else value

    def _check_kind(self) -> None:
        saved, live = self.saved.kind, self._kind
        slots = {slot for slots in self._moments.values() for slot in slots}
        if saved and optimizers.family(saved) != optimizers.family(live):
            known = slots or self.saved.opaque_names
            (self.problems if known else self.misfits).append(
                f"{saved} wrote the optimizer state, and {live} cannot continue from it. Use that optimizer, "
                "or load without optimizer state."
            )
        elif slots and not self._same_kind and not optimizers.NEEDED_STATE.get(optimizers.family(live), set()) <= slots:
            self.problems.append(f"{live} cannot continue from the saved state, which is {some(sorted(slots))}.")

    def _check_trained(self, flat_params: Sequence[FlatParameter], cuts: Cuts) -> None:
        names = self.match.names
        stepped = {id(param): param for flat_param in flat_params for param in flat_param.params}
        trained = [n for key, param in stepped.items() if param.requires_grad for n in cuts[key].names if n in names]
        if new := [name for name in trained if names[name] not in self._group_of]:
            self.misfits.append(f"{some(new)}: trained now, but not in the saved optimizer")
        # DeepSpeed leaves out the empty shares that ranks get when there are more of them than heads.
        idle = [n for key, cut in cuts.items() if key not in stepped and cut.numel for n in cut.names if n in names]
        if dropped := [name for name in idle if names[name] in self._moments or names[name] in self.saved.opaque_names]:
            self.misfits.append(f"{some(dropped)}: saved with optimizer state, but not in this optimizer")
        if untied := [name for name in trained if names[name] != name and names[name] in names]:
            self.misfits.append(f"{some(untied)}: saved as tied to {some(names[n] for n in untied)}, but not tied now")

    def _plan(self, flat_param: FlatParameter, names: list[str]) -> _Plan:
        plan, saved = _Plan(flat_param), self.saved
        if opaque := [name for name in names if name in saved.opaque_names]:
            cut = cut_name(flat_param)
            if (cut := self.match.names.get(cut, cut)) in saved.opaque_values:
                plan.opaque_cut = cut
            elif flat_param.runs:
                self.problems.append(
                    f"{saved.kind} keeps {some(saved.opaque_names[opaque[0]])} in a form that depends on how "
                    f"parameters are cut, and {some(opaque)} are cut differently now. Resume on the saved layout "
                    f"({self.catalog.world_size} ranks, {some(self.catalog.layout.values())}), or load without "
                    "optimizer state."
                )
            return plan
        values: dict[str, dict[str, Any]] = {}
        for name in names:
            slots = [slot for slot in self._moments.get(name, []) if not optimizers.is_scratch(slot)]
            plan.moments |= {slot: Key(name, MOMENT + slot) for slot in slots}
            for slot, value in self._scalars(name).items():
                values.setdefault(slot, {})[name] = value
        for slot, by_name in values.items():
            plain = {name: _plain(value) for name, value in by_name.items()}
            top = max(plain, key=lambda name: plain[name])
            plan.scalars[slot] = by_name[top]
            if behind := [name for name in plain if plain[name] != plain[top] and plain[name] == plain[name]]:
                self.misfits.append(
                    f"{top} has {slot} {plain[top]} and {behind[0]} has {plain[behind[0]]}, but here they share "
                    "one flat tensor (strict=False takes the largest)"
                )
        return plan

    def _scalars(self, name: str) -> dict[str, Any]:
        scalars = self.saved.scalars.get(name, {})
        group = self.saved.groups[self._group_of[name]] if name in self._group_of else {}
        if "step" in group and name in self._moments and not self._same_kind:
            return {"step": group["step"], **scalars}
        return scalars

    def _settings_for(self, flat_param: FlatParameter, names: list[str]) -> dict[str, Any]:
        examples = {self._group_of[name]: name for name in reversed(names) if name in self._group_of}
        if not examples:
            return {}
        options = {
            name: self._transferable(flat_param, self.saved.groups[n], name) for n, name in sorted(examples.items())
        }
        (first, settings), *others = options.items()
        for name, other in others:
            if differing := [
                key for key in {**settings, **other} if _plain(settings.get(key)) != _plain(other.get(key))
            ]:
                self.misfits.append(
                    f"{first} and {name} were saved with different {some(differing)}, but here they share one "
                    "parameter group (strict=False takes the first's)"
                )
        if not self._same_kind and kinds.is_third_party(flat_param.optimizer):
            steps = [int(scalars["step"]) for name in names if "step" in (scalars := self._scalars(name))]
            settings |= {"step": max(steps)} if steps else {}
        elif "step" in flat_param.group:
            settings.setdefault("step", 0)
        return settings

    def _transferable(self, flat_param: FlatParameter, saved: dict[str, Any], name: str) -> dict[str, Any]:
        if saved.get("use_muon", flat_param.group.get("use_muon")) != flat_param.group.get("use_muon"):
            self.problems.append(f"{name} is stepped by Muon in one job and by Adam in the other.")
        if self._same_kind:
            return {key: value for key, value in saved.items() if key not in optimizers.LOCAL_SETTINGS}
        for key in ("amsgrad", "maximize"):
            if saved.get(key) and not self._kind.startswith("torch.optim."):
                self.problems.append(f"The saved optimizer used {key}, which {self._kind} does not apply.")
        shared = {*flat_param.group, *optimizers.SCHEDULE_SETTINGS} - optimizers.LOCAL_SETTINGS - {"step"}
        return {key: value for key, value in saved.items() if key in shared}

    def _make_room(self, plan: _Plan) -> Iterator[Fragment]:
        """Give the tensor the saved state's form. A dummy step would do that too, but it moves the weights."""
        flat_param, master = plan.flat_param, plan.flat_param.master
        state = flat_param.state
        old = dict(state)
        state.clear()
        for slot, tensor in old.items():
            # Its owner may hold another reference to it.
            if slot in flat_param.state_layouts and slot not in plan.moments:
                tensor.zero_()
        for slot, value in plan.scalars.items():
            if slot == "step":
                state[slot] = kinds.step_for(flat_param.optimizer, flat_param.group, master, value, self._same_kind)
            else:
                state[slot] = self._placed(flat_param, slot, value)
        for slot, example in plan.moments.items():
            if slot in flat_param.state_layouts and not flat_param.state_layouts[slot].numel:
                continue
            tensor = state[slot] = (
                old[slot] if isinstance(old.get(slot), torch.Tensor) else self._new(flat_param, slot, example)
            )
            fragments = [self._renamed(fragment) for fragment in flat_param.fragments(tensor, MOMENT + slot, slot)]
            stored = [f for f in fragments if f is not None and f.key in self.catalog.tensors]
            _zero_the_rest(local(tensor), stored)
            yield from stored
        if plan.opaque_cut is not None:
            state |= {s: self._placed(flat_param, s, v) for s, v in self.saved.opaque_values[plan.opaque_cut].items()}
            for slot in self._opaque.get(plan.opaque_cut, []):
                key = Key(plan.opaque_cut, OPAQUE + slot)
                shape, dtype = self.catalog.tensors[key][:2]
                kept = old.get(slot)
                fits = isinstance(kept, torch.Tensor) and (kept.shape, kept.dtype) == (shape, dtype)
                state[slot] = kept if fits else kinds.new_state(flat_param.optimizer, master, shape, dtype)
                yield Fragment(key, Box.whole(shape), state[slot].detach())
        flat_param.set_state(state)

    def _renamed(self, fragment: Fragment) -> Fragment | None:
        name = self.match.names.get(fragment.key.name)
        return None if name is None else replace(fragment, key=Key(name, fragment.key.slot))

    def _new(self, flat_param: FlatParameter, slot: str, example: Key) -> torch.Tensor:
        if state_layout := flat_param.state_layouts.get(slot):
            return torch.empty(state_layout.numel, dtype=state_layout.dtype, device=flat_param.master.device)
        dtype = self.catalog.tensors[example].dtype
        as_saved = self._same_kind and self.catalog.tensors[Key(example.name)].dtype == flat_param.master.dtype
        if dtype.is_floating_point and not (as_saved and kinds.is_third_party(flat_param.optimizer)):
            dtype = kinds.state_dtype(flat_param.optimizer, flat_param.master)
        return flat_param.new_moment(slot, dtype)

    @staticmethod
    def _placed(flat_param: FlatParameter, slot: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        on_host = slot in ("step", "mu_product") and not (
            flat_param.group.get("capturable") or flat_param.group.get("fused")
        )
        # Optimizers change these in place, so each tensor needs its own.
        return value.to("cpu" if on_host else flat_param.master.device, copy=True)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _zero_the_rest(tensor: torch.Tensor, filled: list[Fragment]) -> None:
    """Zero padding and parameters that had no state, without touching memory that the load is about to fill."""
    if sum(fragment.box.volume for fragment in filled) == tensor.numel():
        return
    if not (tensor.is_contiguous() and all(fragment.data.is_contiguous() for fragment in filled)):
        tensor.zero_()
        return
    flat, done = tensor.view(-1), 0
    for start, count in sorted((f.data.storage_offset() - tensor.storage_offset(), f.box.volume) for f in filled):
        flat[done:start].zero_()
        done = int(start) + count
    flat[done:].zero_()
