"""Telling cheaply whether two ranks' copies of a tensor are equal and, if not, how far apart they are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from unified_ckpt.format.safetensors import as_bytes

_SAMPLES = 256
_SEGMENTS = 64
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprints(tensors: Sequence[torch.Tensor], thorough: Sequence[bool]) -> list[bytes]:
    """A digest of a sample of each tensor and, where it is `thorough`, of the sum of all its bits.

    The sum runs on the tensor's device at the speed of its memory, and shows a change in any one element.
    """
    on_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
    for number, (tensor, summed) in enumerate(zip(tensors, thorough)):
        words = _words(tensor)
        pieces = on_device.setdefault(tensor.device, [])
        pieces.append((number, _sample(words).view(torch.uint8)))
        if summed and len(words) > _SAMPLES:
            pieces.append((number, _checksum(words)))
    digests = [xxhash.xxh3_64() for _ in tensors]
    for pieces in on_device.values():
        # One transfer for each device, since each waits for it.
        data, start = as_bytes(torch.cat([piece for _, piece in pieces]).cpu()), 0
        for number, piece in pieces:
            digests[number].update(data[start : start + len(piece)])
            start += len(piece)
    return [digest.digest() for digest in digests]


def probe(tensor: torch.Tensor) -> bytes:
    """What `distance` needs of a copy: a sample of its values, and the sums of some segments."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    # Not all dtypes of one byte can be cast.
    values = values.view(torch.uint8) if values.itemsize == 1 else values
    sums = [segment.float().sum() for segment in values.tensor_split(_SEGMENTS)]
    return bytes(as_bytes(torch.cat([torch.stack(sums), _sample(values).float()]).cpu()))


def distance(first: bytes, second: bytes) -> tuple[float, float]:
    """From the probes of two copies: an estimate of their largest difference, and of their largest value."""
    one, other = (np.frombuffer(data, np.float32).astype(np.float64) for data in (first, second))
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(one - other), nan=np.inf)
    gaps[one.view(np.int64) == other.view(np.int64)] = 0
    largest = np.nan_to_num(np.abs([one[_SEGMENTS:], other[_SEGMENTS:]]), posinf=0).max()
    # A sum also adds up rounding, so it counts only where the difference is too sparse for the sample to meet it.
    return float(gaps[_SEGMENTS:].max() or gaps[:_SEGMENTS].max()), float(largest)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_WORDS[real.itemsize]).reshape(-1)


def _sample(flat: torch.Tensor) -> torch.Tensor:
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    return flat[:: -(-len(flat) // _SAMPLES) | 1].clone(memory_format=torch.contiguous_format)


def _checksum(words: torch.Tensor) -> torch.Tensor:
    aligned = words.is_contiguous() and not (words.nbytes % 8 or words.storage_offset() * words.itemsize % 8)
    words = words.view(torch.int64) if aligned else words
    # In the words' own dtype, which wraps around. A wider one would first make a copy on a GPU.
    return words.sum(0, keepdim=True, dtype=words.dtype).view(torch.uint8)
