"""Load: check that a checkpoint fits, then fill the job's fragments in place."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.errors import MismatchError, ShapeMismatchError, listing, log, some
from unified_ckpt.fragment import ANY_FROZEN, STATE, WORKING, Catalog, Fragment, Key, cast_into
from unified_ckpt.loading import reshard
from unified_ckpt.planning import replicas
from unified_ckpt.planning.catalogs import merge_catalogs
from unified_ckpt.source import Adapter, Match, Request, Restore, Source


@dataclass
class Loaded:
    """A load's result."""

    path: str
    match: Match

    @property
    def client_state(self) -> Any:
        return self.match.states.get(sections.CLIENT_STATE, {})


@dataclass
class Fit:
    """A model's names held against a checkpoint's."""

    # The stored name of each live tensor that fits.
    names: dict[str, str] = field(default_factory=dict)
    # A line for each tensor with another shape, and for each that does not fit in another way.
    reshaped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class PreparedLoad:
    """A load that has passed every check on all ranks, and has changed nothing yet.

    To load several models as one: prepare all, mark all as half loaded, fill all, finish all, and mark all as
    whole. Damage that the last one meets then stops the first from training, and no small state has been set.
    """

    comm: RankGroup
    adapter: Adapter
    match: Match
    restore: Restore
    warnings: list[str]

    def mark_half_loaded(self) -> None:
        self.adapter.mark_half_loaded()

    def mark_whole(self) -> None:
        self.adapter.mark_whole()

    def fill(self) -> None:
        """Read and verify the tensors. Only this can meet damage."""
        comm = self.comm
        with comm.operation("load"), torch.no_grad():
            comm.bind(self.adapter.device, self.adapter.process_groups())
            for warning in self.warnings:
                comm.warn(warning)
            self._fill(self.restore.begin())
            comm.barrier()

    def finish(self) -> Loaded:
        comm, source = self.comm, self.match.source
        with comm.operation("load"), torch.no_grad():
            comm.bind(self.adapter.device, self.adapter.process_groups())
            self.restore.finish()
        log.info("Loaded %s, saved on %d ranks, on %d", source.label, source.catalog.world_size, comm.size)
        return Loaded(source.path, self.match)

    def _fill(self, fragments: list[Fragment]) -> None:
        comm, source = self.comm, self.match.source
        wanted, casts = list(fragments), []
        for fragment in fragments:
            if fragment.working is None:
                continue
            working = Key(fragment.key.name, WORKING)
            if working in source.catalog.tensors:
                wanted.append(Fragment(working, fragment.box, fragment.working))
            else:
                casts.append((fragment.working, fragment.data))
        if self.match.same_cuts and sections.REPLICAS in self.match.states:
            wanted = replicas.redirected(comm.rank, wanted, source.catalog.tensors)
        if self.match.same_ranks and not self.match.same_cuts and sections.REPLICAS in self.match.states:
            # Here a rank holds other parts than it did, so all must read the same copy of a parameter.
            tensors = source.catalog.tensors
            reshard.fill(comm, source, [each for each in wanted if replicas.is_compared(each.key, tensors)], None)
            wanted = [each for each in wanted if not replicas.is_compared(each.key, tensors)]
        reshard.fill(comm, source, wanted, comm.rank if self.match.same_ranks else None)
        for copy, master in casts:
            cast_into(copy, master)


def load(comm: RankGroup, adapter: Adapter, source: Source, request: Request) -> Loaded:
    with comm.operation("load"):
        prepared = prepare(comm, adapter, source, request)
        prepared.fill()
        loaded = prepared.finish()
    prepared.mark_whole()
    return loaded


def prepare(comm: RankGroup, adapter: Adapter, source: Source, request: Request) -> PreparedLoad:
    """Hold the checkpoint against the job, and raise on all ranks if it does not fit."""
    with comm.operation("load"), torch.no_grad():
        comm.bind(adapter.device, adapter.process_groups())
        source.meet(adapter, request)
        adapter.expect(source.catalog)
        live, saved = merge_catalogs(comm, adapter.describe(), to_store=False), source.catalog
        same_ranks = (live.world_size, live.grid) == (saved.world_size, saved.grid)
        same_cuts = same_ranks and live.layout == saved.layout
        fit = fit_weights(live, saved)
        states = source.states(comm.rank if same_ranks else None)
        match = Match(source, request, states, fit.names, same_ranks, same_cuts)
        restore = adapter.plan_restore(match)
        if sparse := sections.names_under(sections.OWNED_SPARSE, states):
            held = comm.union(restore.sparse_buffers)  # a pipeline's stage has only some
            fit.problems += [f"{name}: in the checkpoint, not in the model" for name in sparse if name not in held]
        fatal, drifted = replicas.verdict(states.get(sections.REPLICAS, {}), same_cuts, request)
        left = _refuse_misfits(source, fit, fatal + comm.union(restore.problems), request)

        found = left + fit.warnings + drifted
        if saved.lossy:
            found.append(f"this checkpoint is lossy: {saved.lossy}. The run will not continue exactly.")
        if (odd := source.finiteness) and (odd.diverged or (odd.moments and request.optimizer)):
            found.append(f"{'the run had diverged: ' if odd.diverged else ''}{odd.describe()}.")
        found += comm.union(restore.warnings)
        if not same_ranks:
            found += _first_copies(source)
        warnings = [f"{source.label}: {warning}" for warning in found]
        for note in states.get(sections.NOTES, ()):
            if note not in source.notes:
                warnings.append(f"{source.label}, when it was converted: {note}")
    return PreparedLoad(comm, adapter, match, restore, warnings)


def fit_weights(live: Catalog, saved: Catalog) -> Fit:
    fit, stored, used = Fit(), saved.weights(), set()
    other_names: dict[str, list[str]] = {}
    for alias, name in live.aliases.items():
        other_names.setdefault(name, []).append(alias)
    for name, former in live.former_names.items():
        other_names.setdefault(live.aliases.get(name, name), []).append(former)
    rounded, left_out = [], []
    for name, info in live.weights().items():
        known_as = [saved.aliases.get(n, n) for n in (name, *other_names.get(name, []))]
        found = next((n for n in known_as if n in stored), None)
        if found is None:
            named = info.role != "parameter" and saved.omitted.intersection(known_as)
            if named or (info.role == "frozen" and ANY_FROZEN in saved.omitted):
                left_out.append(name)
            else:
                fit.problems.append(f"{name}: in the model, not in the checkpoint")
            continue
        used.add(found)
        shape, dtype = stored[found][:2]
        if shape != info.shape:
            fit.reshaped.append(f"{name}: saved {shape}, model has {info.shape}")
        elif dtype != info.dtype and not (_can_cast(dtype) and _can_cast(info.dtype)):
            fit.problems.append(f"{name}: saved as {dtype}, model has {info.dtype}")
        else:
            fit.names[name] = found
            if info.role == "parameter" and dtype != info.dtype and not _holds(info.dtype, dtype):
                rounded.append(name)
    for name in stored:
        if name not in used:
            tie = f"tied to {live.aliases[name]} in the model" if name in live.aliases else "not in the model"
            fit.problems.append(f"{name}: in the checkpoint, {tie}")
    if rounded:
        fit.warnings.append(f"this job keeps {some(rounded)} in lower precision than they were saved in.")
    if left_out:
        log.info("The frozen weights %s were not saved, and keep the model's values.", some(left_out))
    return fit


def _can_cast(dtype: torch.dtype) -> bool:
    """An element of a float4 tensor is two values, and torch converts it to nothing."""
    return dtype.is_floating_point and "float4" not in str(dtype)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether one floating-point dtype has all the values of another."""
    return torch.finfo(wide).eps <= torch.finfo(narrow).eps and torch.finfo(wide).max >= torch.finfo(narrow).max


def _refuse_misfits(source: Source, fit: Fit, fatal: list[str], request: Request) -> list[str]:
    """Raise if the load cannot go on. Otherwise the warning about the tensors that it leaves out, if any."""
    misfits = fit.reshaped + fit.problems
    refused = misfits if request.strict else []
    if not refused and not fatal:
        return [f"these are left as they are:{listing(misfits)}"] if misfits else []
    message = f"{source.label} does not fit this job.{listing(refused)}{listing(fatal)}"
    if refused:
        message += "\nBuild the model as it was saved and change it after loading"
        if request.spelling.not_strict:
            message += f", or {request.spelling.not_strict} to leave such tensors as they are"
        message += "."
    error = ShapeMismatchError if fit.reshaped and request.strict else MismatchError
    raise error(message)


def _first_copies(source: Source) -> list[str]:
    """The warning about buffers and small state that differed by rank."""
    # Each rank gets a fresh random stream, and parameters and optimizer state have messages of their own.
    apart = (sections.RNG, sections.OPTIMIZER, sections.OWNED_OPTIMIZER)
    names = sorted(
        key.name
        for key in source.varies
        if source.catalog.tensors[key].role == "buffer" or (key.slot == STATE and not key.name.startswith(apart))
    )
    return [f"{some(names)} differed among the ranks that saved. All ranks get the first rank's."] if names else []
