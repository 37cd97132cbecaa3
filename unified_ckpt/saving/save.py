"""Save: capture the job's models, and write them at once or in the background."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from unified_ckpt.comm import BackgroundRankGroup, RankGroup
from unified_ckpt.conventions import folder_names, sections
from unified_ckpt.exporters import omissions
from unified_ckpt.exporters.optimizer_file import OPTIMIZER_FILE, optimizer_output
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.format.encoded import Encoded, members
from unified_ckpt.format.manifest import DerivedFile
from unified_ckpt.format.rank_file import entry_name, own_entry_name, part_prefix
from unified_ckpt.format.safetensors import Computed
from unified_ckpt.format.staging import is_accelerator
from unified_ckpt.fragment import FIRST_MOMENT, MOMENT, Capture, Catalog, Key, Lossy
from unified_ckpt.options import Options
from unified_ckpt.planning import lossy
from unified_ckpt.planning.save_plan import SavePlan, plan_save
from unified_ckpt.saving.background import Pending
from unified_ckpt.saving.commit import AfterCommit, Destination, PlannedModel, PlannedModels, commit
from unified_ckpt.saving.pool import StagingPool
from unified_ckpt.saving.shared_snapshot import SharedSnapshot
from unified_ckpt.saving.snapshot import Snapshot
from unified_ckpt.saving.unbuffered import Unbuffered
from unified_ckpt.source import Adapter
from unified_ckpt.storage.memory import MemoryStore


@dataclass
class Contents:
    """What a save holds of one model."""

    adapter: Adapter
    # Sections of small state beyond the adapter's own.
    states: Mapping[str, Any] = field(default_factory=dict)
    optimizer: bool = True
    # The frozen weights to leave out.
    omit: Collection[str] = ()
    # The step, where the adapter does not count them.
    step: int | None = None
    # Files with fixed names. Called on rank 0 only.
    derive: Callable[[Catalog], list[Output]] = lambda catalog: []
    # The main model's weight files, which many ranks may write. Called on any rank, and perhaps in the background.
    weight_files: Callable[[Catalog], list[Output]] = lambda catalog: []
    # On rank 0, the files that the model's owner has just written into the folder.
    adopted: Mapping[str, DerivedFile] = field(default_factory=dict)


# By part name. The main model comes first, under None.
Models = Mapping[str | None, Contents]
# Runs a commit for the given ranks, with whatever must come before and after it.
AroundCommit = Callable[[RankGroup, Callable[[AfterCommit], None]], None]


class Writer(NamedTuple):
    """One commit of a background save."""

    destination: Destination
    models: PlannedModels
    around: AroundCommit
    lane: str
    timeout: float


class _Entry(NamedTuple):
    """Something that this rank writes into its file."""

    key: Key
    name: str
    data: torch.Tensor | Computed


def plan(comm: RankGroup, models: Models, options: Options) -> PlannedModels:
    """Capture each model, and agree on who writes what."""
    return {part: _plan_model(comm, part, contents, options) for part, contents in models.items()}


def write(
    comm: RankGroup, destination: Destination, models: PlannedModels, pool: StagingPool, after: AfterCommit
) -> None:
    """Commit from the live tensors."""
    entries = [(entry.name, entry.data) for _, entry in _entries(models, comm.rank)]
    if not any(is_accelerator(tensor.device) for _, tensor in entries):
        return commit(comm, destination, models, entries, after)
    # The smallest snapshot is a double buffer between the device and the disk.
    with closing(Snapshot([], entries, 0, pool)) as snapshot:
        snapshot.take()
        commit(comm, destination, models, snapshot.entries, after)


def in_background(comm: RankGroup, writers: Sequence[Writer], options: Options, pool: StagingPool) -> list[Pending]:
    """A thread for each writer, all of which write the same tensors. Starting the first starts them all.

    That copies what can change before the next optimizer step. The rest is copied until that step.
    """
    destination, models = writers[0].destination, writers[0].models
    # Also a barrier: no rank starts to write unless all have planned.
    hosts = comm.kinds(socket.gethostname())
    ranks_on_host = hosts.count(hosts[comm.rank])
    steady = {part: _steady_keys(model) for part, model in models.items()}
    now: list[tuple[str, torch.Tensor | Computed]] = []
    later: list[tuple[str, torch.Tensor | Computed]] = []
    for part, entry in _entries(models, comm.rank):
        (later if entry.key in steady[part] else now).append((entry.name, entry.data))
    snapshot: Snapshot | Unbuffered
    # A device copies into pinned buffers several times as fast as the host could take the bytes on into a file.
    on_host = not any(is_accelerator(tensor.device) for _, tensor in now + later)
    if writers[1:]:
        snapshot = SharedSnapshot(now, later, pool)
    elif isinstance(destination.folder, MemoryStore) and on_host:
        snapshot = Unbuffered(now, later)
    else:
        snapshot = Snapshot(now, later, options.async_memory or pool.affordable_bytes(ranks_on_host), pool)
    others = [_pending(comm, writer, snapshot, lambda start: start()) for writer in writers[1:]]

    def take(start_first: Callable[[], object]) -> None:
        snapshot.take(lambda: [start() for start in (start_first, *(other.start for other in others))])

    return [_pending(comm, writers[0], snapshot, take), *others]


def _pending(comm: RankGroup, writer: Writer, snapshot: Snapshot | Unbuffered, take: Callable[..., None]) -> Pending:
    helpers = BackgroundRankGroup(writer.timeout, writer.lane, alone=comm.size == 1)
    entries = snapshot.own_entries() if isinstance(snapshot, SharedSnapshot) else snapshot.entries

    def work() -> None:
        with helpers.operation("a background save"), closing(snapshot), torch.no_grad():
            writer.around(helpers, partial(commit, helpers, writer.destination, writer.models, entries))

    adapters = [model.adapter for model in writer.models.values()]
    hooks = [hook for adapter in adapters for hook in adapter.hold_steps(snapshot.wait_until_copied)]
    return Pending(writer.destination.folder.location, work, take, hooks, writer.lane)


def _plan_model(comm: RankGroup, part: str | None, contents: Contents, options: Options) -> PlannedModel:
    adapter = contents.adapter
    comm.bind(adapter.device, adapter.process_groups())
    adapter.begin_save(comm.barrier)
    capture = adapter.capture(optimizer=contents.optimizer, omit=contents.omit)
    if part is not None:  # the generators belong to the process, and go with the main model
        capture.states = {name: state for name, state in capture.states.items() if not name.startswith(sections.RNG)}
    capture.states.update(contents.states)
    if contents.step is not None:
        capture.catalog.step = contents.step
    save_plan, encodings = _agree(comm, capture, options)
    outputs = contents.derive(save_plan.catalog) if comm.rank == 0 else []
    if comm.rank == 0 and options.gather_optimizer and save_plan.optimizer:
        name = folder_names.for_part(OPTIMIZER_FILE, part)
        outputs.append(optimizer_output(name, save_plan.catalog, save_plan.optimizer))
        if omitted := omissions.of_optimizer(save_plan.states):
            comm.warn(omissions.warning(name, omitted))
    # The optimizer file holds what a resume would get, whether or not the save blocks.
    live = not options.async_save and not (encodings and options.gather_optimizer)
    weight_files = cache(partial(contents.weight_files, save_plan.catalog))
    return PlannedModel(adapter, save_plan, encodings, outputs, weight_files, live, contents.adopted)


def _agree(comm: RankGroup, capture: Capture, options: Options) -> tuple[SavePlan, dict[Key, str]]:
    if not options.save_master_weights:
        lossy.drop_masters(capture)
    save_plan = plan_save(comm, capture)
    if not options.save_master_weights:
        save_plan.catalog.lossy = Lossy(masters=any(comm.all_gather(capture.catalog.lossy.masters)))

    def unfit(encodings: Mapping[Key, str]) -> list[str]:
        held = ((key, fragment.data) for key in encodings for fragment in save_plan.held.get(key, ()))
        return comm.union(lossy.out_of_range(held))

    encodings = lossy.choose(save_plan.catalog, save_plan.optimizer, options.optimizer_precision, unfit, comm.warn)
    # Tensors that share an entry need one writer. The same ranks hold them, so the layout of either will do.
    load: Counter[int] = Counter()
    for keys in (members(key, encoding) for key, encoding in encodings.items() if key.slot == FIRST_MOMENT):
        number = min((save_plan.layout_numbers[key] for key in keys), key=lambda n: load[n])
        load[number] += save_plan.catalog.tensors[keys[0]].nbytes
        save_plan.layout_numbers |= dict.fromkeys(keys, number)
    return save_plan, encodings


def _entries(models: PlannedModels, rank: int) -> Iterator[tuple[str | None, _Entry]]:
    for number, (part, model) in enumerate(models.items()):
        prefix, save_plan, encodings = part_prefix(number), model.plan, model.encodings
        for key in save_plan.held:
            # Tensors that share an entry are written under the first one's name.
            keys = members(key, encodings.get(key))
            for box in save_plan.layout(key).of_rank(rank) if key == keys[0] else ():
                views = [save_plan.view(member, box) for member in keys]
                data = Encoded.of(encodings[key], views) if key in encodings else views[0]
                yield part, _Entry(key, prefix + entry_name(key, box), data)
        for fragment in save_plan.own:
            yield part, _Entry(fragment.key, prefix + own_entry_name(fragment.key), fragment.data)


def _steady_keys(model: PlannedModel) -> set[Key]:
    """The tensors that stay as they are until the model's next optimizer step."""
    if not model.adapter.steps_alone_change_state():
        return set()
    held = model.plan.held
    masters = {key for key, fragments in held.items() if all(fragment.working is not None for fragment in fragments)}
    return masters | {key for key in held if key.slot.startswith(MOMENT)}
