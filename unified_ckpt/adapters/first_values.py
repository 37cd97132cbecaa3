"""Which of a model's trained weights began with values that are not finite, such as a mask of -inf.

Only the others can diverge. Each rank answers for its own shards.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from unified_ckpt.adapters.model_record import ModelRecord
from unified_ckpt.fragment import Catalog, Fragment
from unified_ckpt.source import Match

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def unseen(record: ModelRecord, catalog: Catalog) -> set[str]:
    return {name for name, info in catalog.weights().items() if info.role == "parameter"} - record.began_finite.keys()


def note(record: ModelRecord, names: set[str], fragments: Iterable[Fragment], *, has_trained: bool) -> None:
    """Look at these weights. If they may have trained already, NaN is taken for the training's doing."""
    by_device: dict[torch.device, list[Fragment]] = {}
    for fragment in fragments if names else ():
        if fragment.key.name in names and fragment.data.dtype in _DTYPES and fragment.data.numel():
            by_device.setdefault(fragment.data.device, []).append(fragment)
    record.began_finite |= dict.fromkeys(names, True)
    for held in by_device.values():
        # One transfer for each device, since each waits for it.
        ends = torch.stack([end.double() for each in held for end in each.data.detach().aminmax()]).view(-1, 2)
        began_so = ends.isinf() if has_trained else ~ends.isfinite()
        record.began_finite |= {each.key.name: False for each, odd in zip(held, began_so.any(1).tolist()) if odd}


def inherit(record: ModelRecord, match: Match) -> None:
    """The run began with the checkpoint's run. One that was not checked leaves the question open."""
    found, stored = match.source.finiteness, match.source.catalog.weights()
    for name, stored_name in match.names.items():
        if found is not None and stored[stored_name].role == "parameter":
            record.began_finite[name] = stored_name not in found.from_start
        elif record.began_finite.get(name):
            del record.began_finite[name]
