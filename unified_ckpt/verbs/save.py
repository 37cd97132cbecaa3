"""Save: capture the job, and write it at once or in the background."""

from __future__ import annotations

import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from unified_ckpt.comm import BackgroundTeam, Team
from unified_ckpt.errors import OptionError
from unified_ckpt.format.manifest import (
    LATEST,
)
from unified_ckpt.format.rank_file import entry_name, own_entry_name
from unified_ckpt.fragment import MOMENT, Catalog, Key
from unified_ckpt.options import Options
from unified_ckpt.source import Adapter
from unified_ckpt.verbs import background, retention
from unified_ckpt.verbs.commit import Plan, Target, commit
from unified_ckpt.verbs.export import Output
from unified_ckpt.verbs.optimizer_file import OPTIMIZER_FILE, optimizer_output
from unified_ckpt.verbs.share import Share, agree
from unified_ckpt.verbs.snapshot import Snapshot, affordable_bytes

__all__ = ["Contents", "Saved", "Target", "save"]

Held = list[tuple[Key, str, torch.Tensor]]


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


def save(team: Team, adapter: Adapter, target: Target, options: Options, contents: Contents) -> Saved:
    with team.operation("save"), torch.no_grad():
        plan = _plan(team, adapter, target, options, contents)
        held = _to_write(plan.share, team.rank)
        if options.async_save:
            ranks_on_host = team.all_gather(socket.gethostname()).count(socket.gethostname())
            most_bytes = options.async_memory or affordable_bytes(ranks_on_host)
            return Saved(target.folder.location, _start(team, adapter, plan, held, most_bytes))
        entries = [(name, tensor) for _, name, tensor in held]
        if any(tensor.is_cuda for _, tensor in entries):
            # The smallest snapshot is a double buffer between the device and the disk.
            with closing(Snapshot([], entries, 0)) as snapshot:
                snapshot.take()
                commit(team, plan, snapshot.entries)
        else:
            commit(team, plan, entries)
    return Saved(target.folder.location)


def _plan(team: Team, adapter: Adapter, target: Target, options: Options, contents: Contents) -> Plan:
    background.settle()
    team.job_device = adapter.device
    folder = target.folder
    if target.tag == LATEST and target.move_latest:
        raise OptionError(f"The tag {LATEST!r} is the name of the file that points to the latest tag.")
    team.reduce((target.tag, options.keep_last, options.gather_optimizer, options.async_save), _check_calls)
    adapter.check_between_steps()
    save_id = retention.open_save(team, folder, among_tags=target.tag is not None)
    capture = adapter.capture(optimizer=contents.optimizer, omit=contents.omit)
    capture.states.update(contents.states)
    if contents.step is not None:
        capture.catalog.step = contents.step
    share = agree(team, capture)
    outputs = contents.derive(share.catalog) if team.rank == 0 else []
    if team.rank == 0 and options.gather_optimizer and share.optimizer:
        outputs.append(optimizer_output(OPTIMIZER_FILE, share.catalog, share.optimizer))
    team.barrier()
    return Plan(share, target, save_id, outputs, options.keep_last, live=not options.async_save)


def _check_calls(calls: list[Any]) -> None:
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise OptionError(
                f"All ranks must save with the same tag, keep_last, gather_optimizer and async_save: "
                f"rank 0 has {calls[0]}, rank {rank} has {call}."
            )


def _to_write(share: Share, rank: int) -> Held:
    held = [
        (key, entry_name(key, box), share.view(key, box))
        for key in share.held
        for box in share.layout(key).of_rank(rank)
    ]
    return held + [(fragment.key, own_entry_name(fragment.key), fragment.data) for fragment in share.own]


def _start(team: Team, adapter: Adapter, plan: Plan, held: Held, most_bytes: int) -> background.Pending:
    """Copy what can change before the next optimizer step, and leave the rest to be copied until then."""
    steady = set()
    if adapter.steps_alone_change_state():
        masters = {key for key, fragments in plan.share.held.items() if all(f.working is not None for f in fragments)}
        steady = masters | {key for key in plan.share.held if key.slot.startswith(MOMENT)}
    now, later = ([(name, data) for key, name, data in held if (key in steady) == lazy] for lazy in (False, True))
    snapshot, helpers = Snapshot(now, later, most_bytes), BackgroundTeam(team.timeout)

    def work() -> None:
        with helpers.operation("a background save"), closing(snapshot), torch.no_grad():
            commit(helpers, plan, snapshot.entries)

    pending = background.Pending(plan.target.folder.location, work, adapter.hold_steps(snapshot.copied.wait))
    snapshot.take()
    return pending
