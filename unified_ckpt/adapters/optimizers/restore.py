"""Fitting saved optimizer state, which is by name, to the tensors that a live optimizer steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from unified_ckpt.adapters.optimizers import kinds, nested, records, settings
from unified_ckpt.adapters.optimizers.live import LiveOptimizer
from unified_ckpt.adapters.optimizers.owner import Owner, StateView
from unified_ckpt.adapters.optimizers.packing import Unpacker
from unified_ckpt.adapters.optimizers.records import Hints, OwnedState
from unified_ckpt.adapters.optimizers.tensor_state import SavedState, TensorState
from unified_ckpt.adapters.sharding import FlatParameter, local
from unified_ckpt.conventions import optimizers, sections
from unified_ckpt.errors import some
from unified_ckpt.fragment import MOMENT, RANK, STATE, Fragment, Key, OptimizerInfo
from unified_ckpt.source import Match, advise


class OptimizerRestore:
    """A planned load of one job's optimizer. Nothing changes until `begin`."""

    def __init__(self, live: LiveOptimizer, match: Match, scheduler: Any) -> None:
        self._live, self._match = live, match
        self._catalog, self._spelling = match.source.catalog, match.request.spelling
        # Fatal whatever the request, fatal only if it is strict, and never fatal.
        self.problems: list[str] = []
        self.misfits: list[str] = []
        self.warnings: list[str] = []
        self._owned = records.read(OwnedState, match.states.get(sections.OWNED_OPTIMIZER))
        self._unpacker = Unpacker(live.packages, live.masters)
        self._saved = self._saved_state()
        self._check_kind()
        self._check_trained()
        self._check_owned()
        self._states: list[TensorState] = []
        if not self._owned.wholes:
            for owner in live.owners:
                for flat_param in owner.flat_params:
                    self._plan_state(flat_param, in_place=not owner.takes_view)
        self._settings = self._plan_settings(scheduler)
        # By position, since an optimizer's `load_state_dict` replaces its groups.
        factors = {id(planned.group): planned.lr_factor for planned in self._settings.groups}
        self.lr_factors = [factors.get(id(group), 1.0) for group in live.optimizer.param_groups]

    def begin(self) -> list[Fragment]:
        fragments = self._unpacker.fragments(vars(self._owned), self._catalog.tensors)
        return fragments + [fragment for state in self._states for fragment in state.make_room()]

    def finish(self) -> None:
        owned = OwnedState(**self._unpacker.unpack(vars(self._owned)))
        for planned in self._settings.groups:
            settings.apply(planned.group, planned.values)
        states = {id(state.flat_param.master): state.finish() for state in self._states}
        for number, owner in enumerate(self._live.owners):
            if owned.wholes:
                self._load_whole(owner, owned.wholes[number])
            elif owner.takes_view:
                extras = self._fresh_extras(owner) | (owned.extras[number] if owned.extras else {})
                view = StateView(states, shared=self._shared_for(owner), extras=extras)
                owner.load_view(view, keep_dtypes=self._saved.same_kind and not owned.converted)
            else:
                self._set_shared(owner)
        for name, param in self._live.unnamed.items():
            if name in owned.unnamed:
                local(param).copy_(local(owned.unnamed[name]))
        if self._match.request.scheduler:
            for scheduler, state in zip(nested.layerwise_schedulers(self._live.optimizer), owned.schedulers):
                scheduler.load_state_dict(state)

    def _saved_state(self) -> SavedState:
        """What all ranks saved alike or, where they differed and this rank is cut as it was, this rank's own."""
        states, live = self._match.states, self._live
        info, moments = OptimizerInfo(**states[sections.OPTIMIZER]), self._catalog.slots(MOMENT)
        names = self._match.names | {name: name for name in live.unnamed}
        if (own := states.get(sections.RANK_OPTIMIZER)) is not None:
            if self._match.same_ranks and set(live.cut_names()) == set(own["cuts"]):
                info, moments = OptimizerInfo(**own["optimizer"]), own["moments"]
            else:
                self._note_ranks_differed(some(own["differences"]))
        hints = records.read(Hints, states.get(sections.OPTIMIZER_HINTS))
        return SavedState(self._catalog, info, hints, moments, names, same_kind=info.kind == live.kind)

    def _note_ranks_differed(self, what: str) -> None:
        found = f"The optimizer's {what} differed among the ranks that saved"
        if self._match.request.rank_state == "first":
            self.warnings.append(f"{found}. All ranks get the first rank's.")
            return
        advice = advise(self._spelling.first_rank_state, "Or, to give all ranks the first rank's, {}.")
        self.problems.append(f"{found}, and this job is cut differently. Resume on {self._saved_layout()}.{advice}")

    def _note_cut_differs(self, what: str, names: list[str]) -> None:
        advice = advise(self._spelling.without_optimizer, "Or, to start the optimizer afresh, {}.")
        self.problems.append(
            f"{self._saved.info.kind} keeps {what} in a form that depends on how parameters are cut, and "
            f"{some(names)} are cut or grouped differently now. Resume on {self._saved_layout()}.{advice}"
        )

    def _saved_layout(self) -> str:
        return f"the saved layout ({self._catalog.world_size} ranks, {some(self._catalog.layout.values())})"

    def _check_kind(self) -> None:
        saved, live = self._saved.info.kind, self._live.kind or self._saved.info.kind
        slots = {slot for slots in self._saved.moments.values() for slot in slots}
        if saved and optimizers.family(saved) != optimizers.family(live):
            advice = advise(self._spelling.without_optimizer, "Or, to start this one afresh, {}.")
            has_state = slots or self._saved.info.opaque_names
            (self.problems if has_state else self.misfits).append(
                f"{saved} wrote the optimizer state, and {live} cannot continue from it. Use that optimizer.{advice}"
            )
        elif slots and saved != live and not optimizers.NEEDED_STATE.get(optimizers.family(live), set()) <= slots:
            self.problems.append(f"{live} cannot continue from the saved state, which is {some(sorted(slots))}.")

    def _check_trained(self) -> None:
        saved, cuts, names = self._saved, self._live.cuts, self._saved.names
        stepped = {id(param): param for flat_param in self._live.flat_params for param in flat_param.params}
        trained, idle = [], []
        for key, cut in cuts.items():
            loaded = [name for name in cut.names if name in names]
            if key in stepped and stepped[key].requires_grad:
                trained += loaded
            # DeepSpeed leaves out the empty shares that ranks get when there are more of them than heads.
            elif key not in stepped and cut.numel:
                idle += loaded
        if new := [name for name in trained if names[name] not in saved.group_of]:
            self.misfits.append(f"{some(new)}: trained now, but not in the saved optimizer")
        dropped = [name for name in idle if saved.moments.get(names[name]) or names[name] in saved.info.opaque_names]
        if dropped := dropped + [name for name in self._owned.unnamed if name not in self._live.unnamed]:
            self.misfits.append(f"{some(dropped)}: saved with optimizer state, but not in this optimizer")
        if untied := [name for name in trained if names[name] != name and names[name] in names]:
            self.misfits.append(f"{some(untied)}: saved as tied to {some(names[n] for n in untied)}, but not tied now")

    def _check_owned(self) -> None:
        owned, live = self._owned, self._live
        if unknown := self._unpacker.unknown_classes([vars(owned), self._saved.info.opaque_values]):
            self.problems.append(
                f"The optimizer's state holds {some(unknown)}. A load rebuilds only simple classes of the live "
                "optimizer's own package."
            )
        for name, param in live.unnamed.items():
            shape = self._unpacker.shape_of(owned.unnamed.get(name), self._catalog.tensors)
            if shape not in (None, tuple(param.shape)):
                self.problems.append(f"{name}: saved {shape}, the optimizer has {tuple(param.shape)}")
        lists = [each for each in (owned.wholes, owned.extras) if each]
        if any(len(each) != len(live.owners) for each in lists) or owned.cut not in (None, live.cut_digest()):
            slots = next(iter(self._saved.info.opaque_names.values()), []) if owned.wholes else owned.extras[0]
            self._note_cut_differs(some(slots), list(self._saved.group_of))
            return
        cut_alike = self._match.same_ranks and (owned.cut is not None or self._match.same_cuts)
        if not cut_alike and self._owned_state_varies():
            self._note_ranks_differed("state_dict()")
        for number, owner in enumerate(live.owners if not owned.wholes else ()):
            saved = owned.extras[number] if owned.extras else {}
            if owner.wraps_others and not owner.takes_view:
                advice = advise(self._spelling.without_optimizer, "To start it afresh, {}.")
                self.problems.append(f"{owner.name} takes its state in a form that the checkpoint lacks.{advice}")
            elif saved and not owner.has_own_methods:
                self.misfits.append(f"The saved optimizer also kept {some(saved)}, and {owner.name} does not")
            elif lacking := [key for key in self._fresh_extras(owner) if key not in saved]:
                self.warnings.append(f"it does not hold {owner.name}'s {some(lacking)}, which keep their values.")

    def _owned_state_varies(self) -> bool:
        varies = self._match.source.varies
        return Key(sections.OWNED_OPTIMIZER, STATE) in varies or any(key.slot == RANK for key in varies)

    @staticmethod
    def _fresh_extras(owner: Owner) -> dict[Any, Any]:
        """What `load_state_dict` may insist on, and a checkpoint of another optimizer or release lacks."""
        view = owner.view() if owner.takes_view else None
        return view.extras if view else {}

    def _stored_names(self, flat_param: FlatParameter) -> list[str]:
        names = self._saved.names
        return [names[name] for name in self._live.names_of(flat_param) if name in names]

    def _plan_state(self, flat_param: FlatParameter, in_place: bool) -> None:
        names = self._stored_names(flat_param)
        state = TensorState(flat_param, names, self._saved, in_place)
        self._states.append(state)
        if state.cut_differs:
            opaque = [name for name in names if name in self._saved.info.opaque_names]
            self._note_cut_differs(some(self._saved.info.opaque_names[opaque[0]]), opaque)
        advice = advise(self._spelling.not_strict, "To take the largest, {}.")
        self.misfits += [f"{each}, but here they share one flat tensor.{advice}" for each in state.disagreements]

    def _plan_settings(self, scheduler: Any) -> settings.SettingsPlan:
        saved, live = self._saved, self._live
        plan = settings.SettingsPlan(saved.info.kind, saved.hints, self._match.request, scheduler)
        members: dict[int, tuple[FlatParameter, list[str]]] = {}
        for flat_param in live.flat_params:
            members.setdefault(id(flat_param.group), (flat_param, []))[1].extend(self._stored_names(flat_param))
        for flat_param, names in members.values():
            examples = {saved.group_of[name]: name for name in reversed(names) if name in saved.group_of}
            steps = [int(step) for name in names if (step := saved.scalars_of(name).get("step")) is not None]
            if examples:
                groups = {name: saved.info.groups[number] for number, name in sorted(examples.items())}
                plan.add(flat_param.optimizer, flat_param.group, groups, max(steps, default=None))
        for position, group in enumerate(live.optimizer.param_groups):
            if id(group) not in members and position in saved.hints.empty_groups:
                plan.add(live.optimizer, group, {"": saved.hints.empty_groups[position]}, None)
        self.problems += plan.problems
        self.misfits += plan.misfits
        self.warnings += plan.warnings()
        return plan

    def _load_whole(self, owner: Owner, whole: Mapping[str, Any]) -> None:
        values = {id(planned.group): planned.values for planned in self._settings.groups}
        before = [values.get(id(group), {}) for group in owner.optimizer.param_groups]
        owner.load_whole(whole)
        if self._match.request.optimizer_settings == "new":
            for group, planned in zip(owner.optimizer.param_groups, before):
                settings.apply(group, planned)

    def _shared_for(self, owner: Owner) -> dict[Any, Any]:
        if owner is not self._live.owners[0]:
            return {}
        return {key: kinds.placed(owner.flat_params[0], key, value) for key, value in self._saved.info.shared.items()}

    def _set_shared(self, owner: Owner) -> None:
        state = owner.optimizer.state
        for key in [key for key in state if not torch.is_tensor(key)]:
            del state[key]
        state.update(self._shared_for(owner))
