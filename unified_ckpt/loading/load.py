"""Load: check that a checkpoint fits, then fill the job's fragments in place."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.errors import MismatchError, ShapeMismatchError, listing, log, some
from unified_ckpt.fragment import ANY_FROZEN, STATE, WORKING, Catalog, Fragment, Key
from unified_ckpt.loading import reshard
from unified_ckpt.planning import replicas
from unified_ckpt.planning.catalogs import merge_catalogs
from unified_ckpt.source import Adapter, Match, Request, Source


@dataclass
class Loaded:
    """A load's result."""

    path: str
    match: Match

    @property
    def client_state(self) -> Any:
        return self.match.states.get("client_state", {})


@dataclass
class Fit:
    """A model's names held against a checkpoint's."""

    names: dict[str, str] = field(default_factory=dict)
    reshaped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def load(comm: RankGroup, adapter: Adapter, source: Source, request: Request) -> Loaded:
    with comm.operation("load"), torch.no_grad():
        comm.job_device = adapter.device
        source.meet(adapter, request)
        live = merge_catalogs(comm, adapter.describe())
        same = (live.world_size, live.grid) == (source.catalog.world_size, source.catalog.grid)
        rank = comm.rank if same else None
        fit = fit_weights(live, source.catalog)
        match = Match(source, request, source.states(rank), fit.names, same)
        restore = adapter.plan_restore(match)
        same_cuts = same and live.layout == source.catalog.layout
        fatal, drifted = replicas.verdict(match.states.get(replicas.SECTION, {}), same_cuts, request.strict)
        fit.warnings += drifted
        if source.catalog.lossy:
            fit.warnings.append(f"this checkpoint is lossy: {source.catalog.lossy}. The run will not continue exactly.")
        _refuse_or_warn(comm, source, fit, fatal + comm.union(restore.problems), request.strict)
        for warning in fit.warnings + comm.union(restore.warnings) + ([] if same else _first_copies(source)):
            comm.warn(f"{source.path}: {warning}")

        # What the importer said of the files that this checkpoint was converted from.
        for note in (note for note in match.states.get("notes", ()) if note not in source.notes):
            comm.warn(f"{source.path}, when it was converted: {note}")

        fragments = restore.begin()
        working = [Fragment(Key(f.key.name, WORKING), f.box, f.working) for f in fragments if f.working is not None]
        wanted = fragments + [f for f in working if f.key in source.catalog.tensors]
        if same_cuts and replicas.SECTION in match.states:
            wanted = replicas.redirected(comm.rank, wanted, source.catalog.tensors)
        reshard.fill(comm, source, wanted, rank)
        for fragment in fragments:
            if fragment.working is not None and Key(fragment.key.name, WORKING) not in source.catalog.tensors:
                fragment.working.copy_(fragment.data)
        comm.barrier()
        restore.finish()
    log.info("Loaded %s, saved on %d ranks, on %d", source.path, source.catalog.world_size, comm.size)
    return Loaded(source.path, match)


def fit_weights(live: Catalog, saved: Catalog) -> Fit:
    fit, stored, used = Fit(), saved.weights(), set()
    other_names: dict[str, list[str]] = {}
    for alias, name in live.aliases.items():
        other_names.setdefault(name, []).append(alias)
    rounded, left_out = [], []
    for name, info in live.weights().items():
        known_as = [saved.aliases.get(n, n) for n in (name, *other_names.get(name, []))]
        found = next((n for n in known_as if n in stored), None)
        if found is None:
            if info.role == "frozen" and saved.omitted.intersection([*known_as, ANY_FROZEN]):
                left_out.append(name)
            else:
                fit.problems.append(f"{name}: in the model, not in the checkpoint")
            continue
        used.add(found)
        shape, dtype = stored[found][:2]
        if shape != info.shape:
            fit.reshaped.append(f"{name}: saved {shape}, model has {info.shape}")
        elif dtype != info.dtype and not (dtype.is_floating_point and info.dtype.is_floating_point):
            fit.problems.append(f"{name}: saved as {dtype}, model has {info.dtype}")
        else:
            fit.names[name] = found
            if info.role == "parameter" and torch.promote_types(dtype, info.dtype) != info.dtype:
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


def _refuse_or_warn(comm: RankGroup, source: Source, fit: Fit, fatal: list[str], strict: bool) -> None:
    misfits = fit.reshaped + fit.problems
    if misfits and not strict:
        comm.warn(f"{source.path}: these are left as they are:{listing(misfits)}")
        misfits = []
    if misfits or fatal:
        advice = "\nBuild the model as it was saved and change it after loading, or pass strict=False to leave "
        advice += "such tensors as they are."
        error = ShapeMismatchError if fit.reshaped and strict else MismatchError
        raise error(
            f"{source.path} does not fit this job.{listing(misfits)}{listing(fatal)}{advice if misfits else ''}"
        )


def _first_copies(source: Source) -> list[str]:
    # Each rank gets a fresh random stream rather than the first rank's, so those need no warning.
    names = sorted(key.name for key in source.varies if not (key.slot == STATE and key.name.startswith("rng")))
    return [f"{some(names)} differed among the ranks that saved. All ranks get the first rank's."] if names else []
