"""Save: capture the job, and write it at once or in the background."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from unified_ckpt.comm import BackgroundRankGroup, RankGroup
from unified_ckpt.errors import OptionError
from unified_ckpt.exporters.optimizer_file import OPTIMIZER_FILE, optimizer_output
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.format.encoded import Encoded, members
from unified_ckpt.format.manifest import LATEST
from unified_ckpt.format.rank_file import entry_name, own_entry_name
from unified_ckpt.format.safetensors import Computed
from unified_ckpt.format.staging import is_accelerator
from unified_ckpt.fragment import FIRST_MOMENT, MOMENT, Capture, Catalog, Key, Lossy
from unified_ckpt.manager import retention
from unified_ckpt.options import Options
from unified_ckpt.planning import lossy
from unified_ckpt.planning.save_plan import SavePlan, plan_save
from unified_ckpt.saving import background
from unified_ckpt.saving.commit import Plan, Target, commit
from unified_ckpt.saving.pool import StagingPool
from unified_ckpt.saving.snapshot import Snapshot
from unified_ckpt.source import Adapter

__all__ = ["Contents", "Saved", "Target", "save"]

Held = list[tuple[Key, str, torch.Tensor | Computed]]
_AGREED = ("keep_last", "gather_optimizer", "async_save", "save_master_weights", "optimizer_precision")
POOL = StagingPool()


@dataclass(frozen=True)
class Saved:
    """A save's result."""

    path: str
    _pending: background.Pending | None = field(default=None, repr=False, compare=False)

    def wait(self) -> Saved:
        """Return once the checkpoint is committed, or raise why it is not. A blocking save already is."""
        if self._pending is not None:
            self._pending.wait()
        return self


@dataclass
class Contents:
    """What a save holds beyond the adapter's own state, and what it leaves out."""

    states: Mapping[str, Any] = field(default_factory=dict)
    optimizer: bool = True
    omit: Collection[str] = ()
    step: int | None = None
    # Files with fixed names. Called on rank 0 only.
    derive: Callable[[Catalog], list[Output]] = lambda catalog: []


def save(comm: RankGroup, adapter: Adapter, target: Target, options: Options, contents: Contents) -> Saved:
    with comm.operation("save"), torch.no_grad():
        plan = _plan(comm, adapter, target, options, contents)
        held = _to_write(plan.share, plan.encodings, comm.rank)
        if options.async_save:
            ranks_on_host = comm.all_gather(socket.gethostname()).count(socket.gethostname())
            most_bytes = options.async_memory or POOL.affordable_bytes(ranks_on_host)
            return Saved(target.folder.location, _start(comm, adapter, plan, held, most_bytes))
        entries = [(name, tensor) for _, name, tensor in held]
        if any(is_accelerator(tensor.device) for _, tensor in entries):
            # The smallest snapshot is a double buffer between the device and the disk.
            with closing(Snapshot([], entries, 0, POOL)) as snapshot:
                snapshot.take()
                commit(comm, plan, snapshot.entries)
        else:
            commit(comm, plan, entries)
    return Saved(target.folder.location)


def _plan(comm: RankGroup, adapter: Adapter, target: Target, options: Options, contents: Contents) -> Plan:
    background.settle()
    comm.bind(adapter.device, adapter.process_groups())
    folder = target.folder
    if target.tag == LATEST and target.move_latest:
        raise OptionError(f"The tag {LATEST!r} is the name of the file that points to the latest tag.")
    comm.reduce({"tag": target.tag} | {name: getattr(options, name) for name in _AGREED}, _check_calls)
    adapter.check_between_steps()
    save_id = retention.open_save(comm, folder, among_tags=target.tag is not None)
    adapter.begin_save()
    capture = adapter.capture(optimizer=contents.optimizer, omit=contents.omit)
    capture.states.update(contents.states)
    if contents.step is not None:
        capture.catalog.step = contents.step
    share, encodings = _agree(comm, capture, options)
    outputs = contents.derive(share.catalog) if comm.rank == 0 else []
    if comm.rank == 0 and options.gather_optimizer and share.optimizer:
        outputs.append(optimizer_output(OPTIMIZER_FILE, share.catalog, share.optimizer))
    comm.barrier()
    # The optimizer file holds what a resume would get, whether or not the save blocks.
    live = not options.async_save and not (encodings and options.gather_optimizer)
    return Plan(share, target, save_id, outputs, options.keep_last, live, encodings)


def _check_calls(calls: list[dict[str, Any]]) -> None:
    for rank, call in enumerate(calls):
        for name in (name for name in call if call[name] != calls[0][name]):
            raise OptionError(
                f"All ranks must save with the same {name}: "
                f"rank 0 has {calls[0][name]!r}, rank {rank} has {call[name]!r}."
            )


def _agree(comm: RankGroup, capture: Capture, options: Options) -> tuple[SavePlan, dict[Key, str]]:
    if not options.save_master_weights:
        lossy.drop_masters(capture)
    share = plan_save(comm, capture)
    if not options.save_master_weights:
        share.catalog.lossy = Lossy(masters=any(comm.all_gather(capture.catalog.lossy.masters)))

    def unfit(encodings: Mapping[Key, str]) -> list[str]:
        held = ((key, fragment.data) for key in encodings for fragment in share.held.get(key, ()))
        return comm.union(lossy.out_of_range(held))

    encodings = lossy.choose(share.catalog, share.optimizer, options.optimizer_precision, unfit, comm.warn)
    # Tensors that share an entry need one writer. The same ranks hold them, so the layout of either will do.
    load: Counter[int] = Counter()
    for keys in (members(key, encoding) for key, encoding in encodings.items() if key.slot == FIRST_MOMENT):
        number = min((share.layout_numbers[key] for key in keys), key=lambda n: load[n])
        load[number] += share.catalog.tensors[keys[0]].nbytes
        share.layout_numbers |= dict.fromkeys(keys, number)
    return share, encodings


def _to_write(share: SavePlan, encodings: Mapping[Key, str], rank: int) -> Held:
    held: Held = []
    for key in share.held:
        keys = members(key, encodings.get(key))
        for box in share.layout(key).of_rank(rank) if key == keys[0] else ():
            views = [share.view(member, box) for member in keys]
            held.append(
                (key, entry_name(key, box), Encoded.of(encodings[key], views) if key in encodings else views[0])
            )
    return held + [(fragment.key, own_entry_name(fragment.key), fragment.data) for fragment in share.own]


def _start(comm: RankGroup, adapter: Adapter, plan: Plan, held: Held, most_bytes: int) -> background.Pending:
    """Copy what can change before the next optimizer step, and leave the rest to be copied until then."""
    steady = set()
    if adapter.steps_alone_change_state():
        masters = {key for key, fragments in plan.share.held.items() if all(f.working is not None for f in fragments)}
        steady = masters | {key for key in plan.share.held if key.slot.startswith(MOMENT)}
    now, later = ([(name, data) for key, name, data in held if (key in steady) == lazy] for lazy in (False, True))
    plan.target = replace(plan.target, root=plan.target.root.anchored())
    snapshot, helpers = Snapshot(now, later, most_bytes, POOL), BackgroundRankGroup(comm.timeout)

    def work() -> None:
        with helpers.operation("a background save"), closing(snapshot), torch.no_grad():
            commit(helpers, plan, snapshot.entries)

    pending = background.Pending(plan.target.folder.location, work, adapter.hold_steps(snapshot.wait_until_copied))
    snapshot.take()
    return pending
