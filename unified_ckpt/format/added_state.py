"""The file that a rank adds to a save that rank 0 has committed alone: a checksum, and then plain data."""

from __future__ import annotations

import re
from typing import Any

import xxhash

from unified_ckpt.errors import CorruptCheckpointError
from unified_ckpt.format import small_state
from unified_ckpt.storage import Store

ADDED_FILE = re.compile(r"added-(\d{5,})\.bin")
_DIGEST_BYTES = 8


def encode(rank: int, state: Any) -> bytes:
    encoded = small_state.encode(state, f"the state of rank {rank}")
    return xxhash.xxh3_64_digest(encoded) + encoded


def write(data: Store, rank: int, content: bytes) -> None:
    """`data` is the save's data folder, and `content` is from `encode`."""
    data.write(_name(rank), content)


def read(data: Store, rank: int) -> Any:
    """None if the rank added nothing."""
    content = data.read(_name(rank), data.size(_name(rank)) or 0)
    if content is None:
        return None
    digest, encoded = content[:_DIGEST_BYTES], memoryview(content)[_DIGEST_BYTES:]
    if xxhash.xxh3_64_digest(encoded) != digest:
        raise CorruptCheckpointError(f"{data.path(_name(rank))} is damaged: it does not match its checksum.")
    return small_state.decode(encoded, data.path(_name(rank)))


def copy(data: Store, other: Store) -> None:
    for rank in ranks_in(data):
        write(other, rank, encode(rank, read(data, rank)))


def ranks_in(data: Store) -> list[int]:
    return sorted(int(found[1]) for found in map(ADDED_FILE.fullmatch, data.entries()) if found)


def _name(rank: int) -> str:
    return f"added-{rank:05d}.bin"
