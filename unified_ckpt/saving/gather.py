"""Whole tensors from a live job: fragments travel in buckets to rank 0, which streams them into files."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.exporters.optimizer_file import Keys, optimizer_output
from unified_ckpt.exporters.outputs import WINDOW_BYTES, Output, Slab, Wanted, aligned, render, windows
from unified_ckpt.format.manifest import DerivedFile
from unified_ckpt.format.safetensors import DTYPE_NAMES, DTYPES, typed
from unified_ckpt.fragment import Key
from unified_ckpt.geometry import Box
from unified_ckpt.planning.save_plan import SavePlan, plan_save
from unified_ckpt.source import Adapter
from unified_ckpt.storage import Location, Sink, Store, split_file

# Gives rank 0 the wanted tensors. All ranks call it and iterate.
Stream = Callable[[Sequence[Wanted]], Generator[torch.Tensor, None, None]]


def gather_optimizer(comm: RankGroup, adapter: Adapter, file: Location, *, keys: Keys, masters: bool) -> str:
    with comm.operation("gather_optimizer"), torch.no_grad():
        store, name = split_file(file)
        comm.job_device = adapter.device
        capture = adapter.capture(omit=[n for n, info in adapter.describe().weights().items() if info.role == "frozen"])
        capture.states.clear()
        plan = plan_save(comm, capture)
        outputs = [optimizer_output(name, plan.catalog, plan.optimizer, keys=keys, masters=masters)]
        with gathered(comm, partial(live_slabs, comm, plan), store, outputs) as (sinks, _):
            for sink in sinks:
                sink.publish()
    return store.path(name)


@contextmanager
def gathered(
    comm: RankGroup, stream: Stream, store: Store, outputs: Sequence[Output]
) -> Iterator[tuple[list[Sink], dict[str, DerivedFile]]]:
    """Write rank 0's outputs and hand them over unpublished. Those that the block does not publish are dropped."""
    lists = comm.broadcast([[(*key, DTYPE_NAMES[dtype]) for key, dtype in output.wanted] for output in outputs])
    sinks, written = [], {}
    with ExitStack() as cleanup:
        for number, listed in enumerate(lists):
            with closing(stream([(Key(name, slot), DTYPES[dtype]) for name, slot, dtype in listed])) as slabs:
                if comm.rank == 0:
                    output = outputs[number]
                    sinks.append(store.create(output.name, output.most_bytes))
                    cleanup.callback(sinks[-1].abort)
                    written[output.name] = render(output, sinks[-1], slabs)
                    sinks[-1].finish()
                for _ in slabs:
                    pass
        yield sinks, written


def live_slabs(comm: RankGroup, plan: SavePlan, wanted: Sequence[Wanted]) -> Generator[torch.Tensor, None, None]:
    """All ranks iterate. Only rank 0 gets slabs, and it receives the next window while it writes this one."""
    device = comm.device
    arriving = _live_windows(comm, plan, wanted, device)
    on_device = None if device.type == "cpu" else partial(torch.accelerator.set_device_index, device.index)
    with ThreadPoolExecutor(1, "unified_ckpt-gather", on_device) as pool:
        ahead = pool.submit(next, arriving, None)
        try:
            while (slabs := ahead.result()) is not None:
                ahead = pool.submit(next, arriving, None)
                yield from slabs
        finally:
            ahead.result()  # if the other ranks have failed too, they are not waiting to hear of it again


def _live_windows(
    comm: RankGroup, plan: SavePlan, wanted: Sequence[Wanted], device: torch.device
) -> Iterator[list[torch.Tensor]]:
    if not wanted:
        return
    root, on_host = comm.rank == 0, device.type == "cpu"
    wire = torch.empty(WINDOW_BYTES, dtype=torch.uint8, device=device)
    size = WINDOW_BYTES if root else 0
    hosts = cycle(
        [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=root and not on_host) for _ in range(2)]
    )
    staged = None if on_host else torch.empty(size, dtype=torch.uint8, device=device)
    for window, host in zip(windows(plan.catalog, wanted), hosts):
        assembled = host if staged is None else staged
        parts = _parts_by_rank(comm, plan, window)
        counts = [0] + [sum(_nbytes(*part) for part in sent) for sent in parts[1:]]
        if len(wire) < sum(counts):  # alignment can add a little
            wire = torch.empty(sum(counts), dtype=torch.uint8, device=device)
        nothing = [0] * comm.size
        if not root:
            for slab, box, place in _packed(wire, parts[comm.rank]):
                place.copy_(plan.view(slab.key, box))
            comm.all_to_all(assembled, nothing, wire, [counts[comm.rank], *nothing[1:]])
            continue
        for slab, box in parts[0]:
            slab.inside(assembled)[box.slices(slab.box)].copy_(plan.view(slab.key, box))
        comm.all_to_all(wire, counts, assembled, nothing)
        for slab, box, place in _packed(wire, [part for sent in parts[1:] for part in sent]):
            slab.inside(assembled)[box.slices(slab.box)].copy_(place)
        if host is not assembled:
            host.copy_(assembled)
        yield [slab.inside(host) for slab in window]
    if not on_host:
        torch.accelerator.synchronize(device)


def _parts_by_rank(comm: RankGroup, plan: SavePlan, window: list[Slab]) -> list[list[tuple[Slab, Box]]]:
    parts: list[list[tuple[Slab, Box]]] = [[] for _ in range(comm.size)]
    for slab in window:
        for rank, held in plan.layout(slab.key).overlapping(slab.box):
            if comm.rank in (0, rank) and (shared := held.overlap(slab.box)):
                parts[rank].append((slab, shared))
    return parts


def _nbytes(slab: Slab, box: Box) -> int:
    return aligned(box.volume * slab.dtype.itemsize)


def _packed(wire: torch.Tensor, parts: list[tuple[Slab, Box]]) -> Iterator[tuple[Slab, Box, torch.Tensor]]:
    offset = 0
    for slab, box in parts:
        yield slab, box, typed(wire, offset, box.size, slab.dtype)
        offset += _nbytes(slab, box)
