"""The arithmetic of the lossy encodings: blocks of 64 values as scales and codes, on any device.

Decoding uses integers and at most one rounded product, so every reader gets the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

BLOCK = 64
# Larger magnitudes are stored exactly. With roots of at least 1 / MOST, no square or quotient leaves float32's range.
MOST = 2.0**60
_STEP_SHIFT = 12  # a record's 16-bit step counts in units of 2**12 of a float32's bits
_OCTAVE = 1 << 23  # between the bits of a float32 and those of its double
# The widest step between roots. It bounds how far a second moment is rounded down: to 4/9 and 8/9 of itself.
_WIDEST = {4: _OCTAVE, 8: _OCTAVE // 8}


class Code(NamedTuple):
    """`signed` values are linear. Non-negative ones keep their `root`, on a scale that is nearly logarithmic.

    Adam's moments use both: the root of the second, and the first divided by that root. That quotient is the update,
    so however the second moment is rounded, the update is not changed by it.
    """

    signed: bool
    root: bool
    bits: int

    @property
    def record_bytes(self) -> int:
        return self._signed_bytes + self._root_bytes

    @property
    def _signed_bytes(self) -> int:
        """A bfloat16 scale, and the codes."""
        return 2 + BLOCK * self.bits // 8 if self.signed else 0

    @property
    def _root_bytes(self) -> int:
        """The top level and the step in 16 bits each, and the codes."""
        return 4 + BLOCK * self.bits // 8 if self.root else 0

    def encode(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        """Records from float32 blocks: one tensor of them, or the first and the second moment."""
        if not self.root:
            return torch.cat(_encode_signed(values[0], self.bits), 1)
        roots = values[-1].sqrt()
        parts, floor = _encode_roots(roots, self.bits)
        if self.signed:
            # A root under its block's floor is raised to it. Its first moment is kept, so its update can only shrink.
            updates = values[0] / torch.maximum(roots, floor)
            parts = _encode_signed(updates.mul_(roots.sign_()), self.bits) + parts
        return torch.cat(parts, 1)

    def decode(self, records: torch.Tensor) -> list[torch.Tensor]:
        """The float32 blocks that `encode` was given, as nearly as the records hold them."""
        if not self.root:
            return [_decode_signed(records, self.bits)]
        roots = _decode_roots(records[:, self._signed_bytes :], self.bits)
        if not self.signed:
            return [roots.mul_(roots)]
        first_moments = _decode_signed(records[:, : self._signed_bytes], self.bits).mul_(roots)
        return [first_moments, roots.mul_(roots)]


def _encode_signed(values: torch.Tensor, bits: int) -> list[torch.Tensor]:
    zero = 2 ** (bits - 1)  # the code of the value 0
    scale = (values.abs().amax(1, keepdim=True) / (zero - 1)).bfloat16()
    codes = (values / scale.float().clamp_min_(2.0**-126)).round_().clamp_(1 - zero, zero - 1).add_(zero)
    return [scale.view(torch.uint8), _pack(codes, bits)]


def _decode_signed(records: torch.Tensor, bits: int) -> torch.Tensor:
    scale = (_word(records, 0) << 16).view(torch.float32)
    return _unpack(records[:, 2:], bits).float().sub_(2 ** (bits - 1)).mul_(scale)


def _encode_roots(roots: torch.Tensor, bits: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Also returns each block's least level. The bits of a float32, read as an integer, stand in for its logarithm."""
    top_code = 2**bits - 1
    nonzero = roots.sign()  # the code 0 is kept for exact zeros
    logs = roots.clamp_min(1 / MOST).view(torch.int32)
    top = logs.view(torch.float32).amax(1, keepdim=True).bfloat16()
    top_log = top.float().view(torch.int32)
    depths = (top_log - logs).float().mul_(nonzero)

    # The step spreads the codes from the block's top down to its deepest root, unless that makes it too wide.
    depth_per_step = (top_code - 1) << _STEP_SHIFT
    step = (depths.amax(1, keepdim=True) / depth_per_step).ceil_().clamp_(1, _WIDEST[bits] >> _STEP_SHIFT)
    codes = depths.div_(step * -(1 << _STEP_SHIFT)).round_().add_(top_code).clamp_(1, top_code).mul_(nonzero)
    floor = (top_log - step.int() * depth_per_step).view(torch.float32)
    return [top.view(torch.uint8), step.short().view(torch.uint8), _pack(codes, bits)], floor


def _decode_roots(records: torch.Tensor, bits: int) -> torch.Tensor:
    codes = _unpack(records[:, 4:], bits).int()
    nonzero = codes.sign()
    top_log, step = _word(records, 0) << 16, _word(records, 2) << _STEP_SHIFT
    logs = codes.sub_(2**bits - 1).mul_(step).add_(top_log)
    return logs.mul_(nonzero).view(torch.float32)


def _word(records: torch.Tensor, at: int) -> torch.Tensor:
    """The little-endian 16-bit number at this byte of each record."""
    low, high = records[:, at : at + 1].int(), records[:, at + 1 : at + 2].int()
    return low | (high << 8)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 4:
        codes = torch.add(codes[:, : BLOCK // 2], codes[:, BLOCK // 2 :], alpha=16)
    # A CPU casts floats to bytes several times faster by way of integers.
    return codes.int().to(torch.uint8)


def _unpack(data: torch.Tensor, bits: int) -> torch.Tensor:
    return data if bits == 8 else torch.cat([data & 15, data >> 4], 1)
