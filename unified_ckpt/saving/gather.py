"""Whole tensors from a live job: fragments travel a window at a time to rank 0, which streams them into files."""

from __future__ import annotations

from collections.abc import Callable, Container, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle

import torch

from unified_ckpt.comm import RankGroup
from unified_ckpt.comm.backends import synchronize
from unified_ckpt.comm.routes import Route
from unified_ckpt.exporters import omissions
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
# On rank 0, the slabs of one window after another, in host memory.
Windows = Generator[list[torch.Tensor], None, None]
# Boxes of whole tensors, each with the slab that it lies in.
Parts = list[tuple[Slab, Box]]


def gather_optimizer(comm: RankGroup, adapter: Adapter, file: Location, *, keys: Keys, masters: bool) -> str:
    with comm.operation("gather_optimizer"), torch.no_grad():
        comm.bind(adapter.device, adapter.process_groups())
        store, name = split_file(file)
        frozen = [weight for weight, info in adapter.describe().weights().items() if info.role == "frozen"]
        capture = adapter.capture(omit=frozen)
        omitted = omissions.of_optimizer(capture.states)
        capture.states.clear()
        plan = plan_save(comm, capture)
        # Planning adds a section if the ranks' optimizers differ.
        omitted += omissions.of_optimizer(plan.states)
        outputs = [optimizer_output(name, plan.catalog, plan.optimizer, keys=keys, masters=masters)]
        if omitted:
            comm.warn(omissions.warning(store.path(name), omitted))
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
    if not wanted:
        return
    links = comm.device_links()
    route = links.route(0, range(comm.size)) if links.groups else None
    if route is None:
        arriving = _windows_by_host(comm, plan, wanted)
    else:
        arriving = _windows_by_device(comm, plan, wanted, route, links.device)
    # The thread below is not in the caller's stream, so it would not wait for what is queued there.
    synchronize(fragment.data for fragments in plan.held.values() for fragment in fragments)
    # A new thread starts on the first device, where it would make a context.
    set_device = partial(torch.accelerator.set_device_index, links.device.index) if links.device.index else None
    with closing(arriving), ThreadPoolExecutor(1, "unified_ckpt-gather", set_device) as pool:
        ahead = pool.submit(next, arriving, None)
        try:
            while (slabs := ahead.result()) is not None:
                ahead = pool.submit(next, arriving, None)
                yield from slabs
        finally:
            ahead.result()  # if the other ranks have failed too, they are not waiting to hear of it again


def _windows_by_device(
    comm: RankGroup, plan: SavePlan, wanted: Sequence[Wanted], route: Route, device: torch.device
) -> Windows:
    """Each rank puts its parts into a zeroed window on its device, and training's groups merge them on rank 0."""
    staging = torch.empty(WINDOW_BYTES, dtype=torch.uint8, device=device)
    for window, host in zip(windows(plan.catalog, wanted), _host_windows(comm, pinned=True)):
        used = window[-1].offset + _nbytes(window[-1], window[-1].box)
        staging[:used].zero_()
        _copy_own(plan, _parts_by_rank(comm, plan, window, [comm.rank])[comm.rank], staging)
        comm.barrier()  # keeps failed and slow ranks out of the collective
        route.merge(staging[:used])
        if comm.rank == 0:
            host[:used].copy_(staging[:used])
            yield [slab.inside(host) for slab in window]
    torch.accelerator.synchronize(device)


def _windows_by_host(comm: RankGroup, plan: SavePlan, wanted: Sequence[Wanted]) -> Windows:
    """Each rank packs its parts, and sends just those to rank 0 over gloo."""
    wire = torch.empty(WINDOW_BYTES, dtype=torch.uint8, device="cpu")
    nothing = [0] * comm.size
    for window, host in zip(windows(plan.catalog, wanted), _host_windows(comm, pinned=False)):
        parts = _parts_by_rank(comm, plan, window, range(comm.size) if comm.rank == 0 else [comm.rank])
        counts = [0] + [sum(_nbytes(*part) for part in sent) for sent in parts[1:]]
        if len(wire) < sum(counts):  # alignment can add a little
            wire = torch.empty(sum(counts), dtype=torch.uint8, device="cpu")
        if comm.rank != 0:
            for slab, box, place in _packed(wire, parts[comm.rank]):
                place.copy_(plan.view(slab.key, box))
            comm.all_to_all(host, nothing, wire, [counts[comm.rank], *nothing[1:]])
            continue
        _copy_own(plan, parts[0], host)
        comm.all_to_all(wire, counts, host, nothing)
        for slab, box, place in _packed(wire, [part for sent in parts[1:] for part in sent]):
            slab.inside(host)[box.slices(slab.box)].copy_(place)
        yield [slab.inside(host) for slab in window]


def _host_windows(comm: RankGroup, pinned: bool) -> Iterator[torch.Tensor]:
    """Rank 0's two buffers in turn. On the other ranks they are empty."""
    size = WINDOW_BYTES if comm.rank == 0 else 0
    return cycle([torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned and size > 0) for _ in range(2)])


def _copy_own(plan: SavePlan, parts: Parts, window: torch.Tensor) -> None:
    for slab, box in parts:
        slab.inside(window)[box.slices(slab.box)].copy_(plan.view(slab.key, box))


def _parts_by_rank(comm: RankGroup, plan: SavePlan, window: list[Slab], ranks: Container[int]) -> list[Parts]:
    """What each of these ranks gives to the window. The lists of the other ranks stay empty."""
    parts: list[Parts] = [[] for _ in range(comm.size)]
    for slab in window:
        for rank, held in plan.layout(slab.key).overlapping(slab.box):
            if rank in ranks and (shared := held.overlap(slab.box)):
                parts[rank].append((slab, shared))
    return parts


def _nbytes(slab: Slab, box: Box) -> int:
    return aligned(box.volume * slab.dtype.itemsize)


def _packed(wire: torch.Tensor, parts: Parts) -> Iterator[tuple[Slab, Box, torch.Tensor]]:
    offset = 0
    for slab, box in parts:
        yield slab, box, typed(wire, offset, box.size, slab.dtype)
        offset += _nbytes(slab, box)
