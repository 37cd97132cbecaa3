"""`save_state` where nothing is sharded. Many scripts call it under `if accelerator.is_main_process`, as stock allows.

So the main process commits the whole checkpoint alone. Another rank that calls waits for it, and adds its own state.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from unified_ckpt.adapters import is_engine, rng, splits
from unified_ckpt.adapters.optimizers import nested
from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.comm import RankGroup, roll_call
from unified_ckpt.comm.open_call import OpenCall, collectives_so_far
from unified_ckpt.conventions import sections
from unified_ckpt.errors import log, some
from unified_ckpt.format import added_state
from unified_ckpt.format.manifest import data_folder
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.integrations.accelerate import own_state
from unified_ckpt.integrations.accelerate.prepared_models import prepared
from unified_ckpt.manager.registry import registry
from unified_ckpt.options import Options
from unified_ckpt.saving.background import Pending, Saved
from unified_ckpt.source import Match, Request, Source
from unified_ckpt.storage import open_store

_STARTED, _COMMITTED = "started", "committed"


def saves_alone(accelerator: Any) -> bool:
    """Whether the main process holds all that is trained. With automatic names, stock too needs all ranks to call."""
    if accelerator.num_processes == 1 or accelerator.project_configuration.automatic_checkpoint_naming:
        return False
    if not dist.is_initialized() or collectives_so_far() is None or any(map(_is_sharded, accelerator._models)):
        return False
    synced = {
        id(param)
        for model in accelerator._models
        for name, param in unwrap(model).named_parameters()
        if name not in getattr(unwrap(model), "_ddp_params_and_buffers_to_ignore", ())
    }
    optimizers = [model.job.optimizer for model in prepared(accelerator)[0].values() if model.job.optimizer is not None]
    if any(map(nested.is_shared_out, optimizers)):
        return False
    stepped = (each.param for optimizer in optimizers for each in nested.stepped_parameters(optimizer))
    return all(id(param) in synced or not param.requires_grad for param in stepped)


def save(accelerator: Any, options: Options, prepare: Callable[[], None], commit: Callable[[], Saved]) -> None:
    """Each rank that calls runs `prepare`, and only the main process `commit`."""
    if accelerator.is_main_process:
        roll_call.confirm(options.timeout)
        return _lead(OpenCall("save_state", options.timeout), accelerator, prepare, commit)
    try:
        roll_call.confirm(options.timeout)
        _add_own_state(OpenCall("save_state", options.timeout), accelerator, prepare, options.async_save)
    except dist.DistError as error:
        log.warning("The main process has ended, so this rank's own state is not in its last save: %s", error)


def _lead(call: OpenCall, accelerator: Any, prepare: Callable[[], None], commit: Callable[[], Saved]) -> None:
    try:
        prepare()
        digests = own_state.digests(own_state.capture(accelerator))
        saved = commit()
    except Exception as error:
        call.post(_STARTED, error=error)
        call.wait_for_those_inside()
        raise
    call.post(_STARTED, set(digests.values()))
    folder, save_id = open_store(saved.path).anchored(), registry.highest

    def report(error: Exception | None) -> None:
        call.post(_COMMITTED, folder.child(data_folder(save_id)).location, error)
        call.wait_for_those_inside()

    if saved._pending is None:
        report(None)
    else:
        saved._pending.when_ended(report)


def _add_own_state(call: OpenCall, accelerator: Any, prepare: Callable[[], None], in_background: bool) -> None:
    call.enter()
    try:
        prepare()
        items = own_state.capture(accelerator)
        mine, mains = own_state.digests(items), call.receive(_STARTED)
        differing = {item: value for item, value in items.items() if mine[item] not in mains}
        content = added_state.encode(dist.get_rank(), {"rng": _generators(accelerator), "items": differing})
    except BaseException:
        call.leave()
        raise

    def write() -> None:
        try:
            added_state.write(open_store(call.receive(_COMMITTED)), dist.get_rank(), content)
        finally:
            call.leave()

    if in_background:
        pending = Pending("this rank's own state", write, lambda start: start(), [])
        registry.track(pending)
        pending.start()
    else:
        write()


def _generators(accelerator: Any) -> dict[str, Any]:
    job = prepared(accelerator)[0][None].job
    return rng.capture(job.device, job.accelerators()[1:])


def _is_sharded(model: Any) -> bool:
    if is_engine(model) or splits.place_of(model) or splits.rules_of(model):
        return True
    return any(isinstance(param, DTensor) for param in model.parameters())


class AddedState:
    """The load's side. It is read, and so checked, before anything changes."""

    def __init__(self, comm: RankGroup, source: Source, processes: int) -> None:
        self._comm, self._source, self.same_ranks = comm, source, processes == comm.size
        assert isinstance(source, UnifiedSource)
        data = source.store.child(data_folder(source.manifest.id))
        self._saved = {rank: added_state.read(data, rank) for rank in range(comm.rank, processes, comm.size) if rank}

    def restore(self, accelerator: Any, match: Match, request: Request) -> None:
        comm, label, generators = self._comm, self._source.label, request.rng
        added = [state for state in self._saved.values() if state is not None]
        absent = sorted(comm.union([rank for rank, state in self._saved.items() if state is None]))
        if absent and generators:
            comm.warn(
                f"{label} was saved without rank {some(absent)}, so only the main process's random generators and "
                "buffers are known. For an exact resume, call save_state on all ranks."
            )
        first = {name: state for name, state in match.states.items() if name.startswith(sections.RNG)}
        job = prepared(accelerator)[0][None].job
        devices = job.device, job.accelerators()[1:]
        if self.same_ranks:
            if added:
                own_state.restore(accelerator, added[0]["items"], request)
            if generators and (added or comm.rank == 0):
                rng.set_all(added[0]["rng"] if added else first, *devices)
            return
        differed = comm.union([" ".join(item).strip() for state in added for item in state["items"]])
        if differed:
            comm.warn(f"{label}: {some(differed)} differed among the ranks that saved. All ranks get the first rank's.")
        unequal = comm.union([name for state in added for name in rng.unequal(first, state["rng"])])
        if generators and not (absent and comm.rank):
            rng.restore(replace(match, same_ranks=False), *devices, comm.rank, unequal)
