"""A large model's files, written by many ranks.

Each writer reads its byte ranges of those files back from the rank files, so no tensor travels among the ranks. Rank 0
begins the files, and later publishes them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import xxhash

from unified_ckpt.errors import UnsupportedError
from unified_ckpt.exporters.outputs import Output, keys_in_range, stored_range
from unified_ckpt.format.manifest import DerivedFile, digest_of_ranges
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.planning.balance import balance
from unified_ckpt.storage import SharedFile, Store

# Every writer reads every rank's index, which a smaller share or more writers would not repay.
LEAST_SHARE_BYTES = 128 << 20
_MOST_WRITERS = 64
# Reading masters back moves three times the file's bytes. On fewer machines, a gather to rank 0 takes no longer.
_LEAST_MACHINES_WHEN_LIVE = 4


class Range(NamedTuple):
    """Bytes of a file that one rank writes."""

    name: str
    start: int
    stop: int


def is_worth_sharing(outputs: Sequence[Output], ranks: int, machines: int, live: bool) -> bool:
    """`live` says that rank 0 could gather the tensors from the job instead."""
    return _writer_count(outputs, ranks) > 1 and (not live or machines >= _LEAST_MACHINES_WHEN_LIVE)


def assign(store: Store, outputs: Sequence[Output], ranks: int) -> dict[int, list[Range]]:
    """Each writer's ranges, by rank. The writers are spread over the ranks, and so over the machines."""
    count = _writer_count(outputs, ranks)
    share = -(-sum(output.most_bytes for output in outputs) // count)
    ranges = []
    for output in outputs:
        size = output.most_bytes
        unit = store.range_unit(size) or size
        step = -(-share // unit) * unit
        ranges += [Range(output.name, start, min(start + step, size)) for start in range(0, size, step)]
    shares = balance(ranges, count, lambda part: part.stop - part.start)
    return {number * ranks // count: share for number, share in enumerate(shares) if share}


class SharedFiles:
    """Rank 0's side. The files that are not published when `staged` ends are dropped."""

    def __init__(self, store: Store, outputs: Sequence[Output], ranks: int, staged: ExitStack) -> None:
        self._outputs = [output for output in outputs if output.groups]
        self._ranges = assign(store, self._outputs, ranks)
        self.files: dict[str, SharedFile] = {}
        for output in self._outputs:
            self.files[output.name] = store.share(output.name, output.most_bytes)
            staged.callback(self.files[output.name].abort)

    def orders(self) -> Any:
        """What `write_share` needs, as plain data."""
        files = {output.name: (self.files[output.name].token, _mark(output)) for output in self._outputs}
        return files, {rank: list(map(tuple, ranges)) for rank, ranges in self._ranges.items()}

    def finish(self, reports: Sequence[Any]) -> dict[str, DerivedFile]:
        """`reports` has what `write_share` returned, by rank."""
        done = sorted(pair for rank, ranges in self._ranges.items() for pair in zip(ranges, reports[rank]))
        derived = {}
        for name, file in self.files.items():
            ranges, results = zip(*(pair for pair in done if pair[0].name == name))
            digests, receipts = zip(*results)
            file.finish(receipts)
            range_size = ranges[0].stop if ranges[1:] else None
            derived[name] = DerivedFile(size=ranges[-1].stop, digest=digest_of_ranges(digests), range_size=range_size)
        return derived

    def abort(self) -> None:
        for file in self.files.values():
            file.abort()


def has_share(orders: Any, rank: int) -> bool:
    return rank in orders[1]


def write_share(store: Store, source: UnifiedSource, outputs: Sequence[Output], orders: Any, rank: int) -> list[Any]:
    """Write this rank's ranges. Returns the digest of each, with the store's receipt."""
    files, ranges = orders
    by_name = {output.name: output for output in outputs}
    needed = set()
    for name, start, stop in ranges[rank]:
        if name not in by_name or _mark(by_name[name]) != files[name][1]:
            raise UnsupportedError(f"Rank {rank}'s model gives another {name} than rank 0's.")
        needed |= keys_in_range(source.catalog, by_name[name], start, stop)
    source.expect_only(needed)
    report = []
    for name, start, stop in ranges[rank]:
        digest = xxhash.xxh3_64()
        chunks = _hashed(stored_range(source, by_name[name], start, stop), digest)
        receipt = store.write_range(name, by_name[name].most_bytes, files[name][0], start, chunks)
        report.append((digest.digest(), receipt))
    return report


def _writer_count(outputs: Sequence[Output], ranks: int) -> int:
    nbytes = sum(output.most_bytes for output in outputs if output.groups)
    return max(min(ranks, _MOST_WRITERS, nbytes // LEAST_SHARE_BYTES), 1)


def _mark(output: Output) -> bytes:
    """Equal on two ranks if they would write the same file."""
    return xxhash.xxh3_128_digest(output.header + repr(output.wanted).encode())


def _hashed(chunks: Iterator[bytes | memoryview], digest: xxhash.xxh3_64) -> Iterator[bytes | memoryview]:
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
