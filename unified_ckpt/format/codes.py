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
_STEP_SHIFT = 12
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
        return self.signed * (2 + BLOCK * self.bits // 8) + self.root * (4 + BLOCK * self.bits // 8)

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
        if not self.root:
            return [_decode_signed(records, self.bits)]
        split = self.signed * (2 + BLOCK * self.bits // 8)
        roots = _decode_roots(records[:, split:], self.bits)
        first = [_decode_signed(records[:, :split], self.bits).mul_(roots)] if self.signed else []
        return [*first, roots.mul_(roots)]


def _encode_signed(values: torch.Tensor, bits: int) -> list[torch.Tensor]:
    zero = 1 << bits - 1
    scale = (values.abs().amax(1, keepdim=True) / (zero - 1)).bfloat16()
    codes = (values / scale.float().clamp_min_(2.0**-126)).round_().clamp_(1 - zero, zero - 1).add_(zero)
    return [scale.view(torch.uint8), _pack(codes, bits)]


def _decode_signed(records: torch.Tensor, bits: int) -> torch.Tensor:
    scale = (_word(records, 0) << 16).view(torch.float32)
    return _unpack(records[:, 2:], bits).float().sub_(1 << bits - 1).mul_(scale)


def _encode_roots(roots: torch.Tensor, bits: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Also returns each block's least level. The bits of a float32, read as an integer, stand in for its logarithm."""
    last, used = (1 << bits) - 1, roots.sign()
    logs = roots.clamp_min(1 / MOST).view(torch.int32)
    top = logs.view(torch.float32).amax(1, keepdim=True).bfloat16()
    top_log = top.float().view(torch.int32)
    depths = (top_log - logs).float().mul_(used)
    step = (depths.amax(1, keepdim=True) / ((last - 1) << _STEP_SHIFT)).ceil_().clamp_(1, _WIDEST[bits] >> _STEP_SHIFT)
    codes = depths.div_(step * -(1 << _STEP_SHIFT)).round_().add_(last).clamp_(1, last).mul_(used)
    floor = (top_log - step.int() * ((last - 1) << _STEP_SHIFT)).view(torch.float32)
    return [top.view(torch.uint8), step.short().view(torch.uint8), _pack(codes, bits)], floor


def _decode_roots(records: torch.Tensor, bits: int) -> torch.Tensor:
    codes = _unpack(records[:, 4:], bits).int()
    used = codes.sign()
    logs = codes.sub_((1 << bits) - 1).mul_(_word(records, 2) << _STEP_SHIFT).add_(_word(records, 0) << 16)
    return logs.mul_(used).view(torch.float32)


def _word(records: torch.Tensor, at: int) -> torch.Tensor:
    return records[:, at : at + 1].int() | records[:, at + 1 : at + 2].int() << 8


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 4:
        codes = torch.add(codes[:, : BLOCK // 2], codes[:, BLOCK // 2 :], alpha=16)
    # A CPU casts floats to bytes several times faster by way of integers.
    return codes.int().to(torch.uint8)


def _unpack(data: torch.Tensor, bits: int) -> torch.Tensor:
    return data if bits == 8 else torch.cat([data & 15, data >> 4], 1)
