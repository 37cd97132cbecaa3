"""What a rank adds to a save that the main process made alone: its generators, and whatever else differs from there.

Each object gives and takes its state through its own `state_dict()` and `load_state_dict()`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves

from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.format import small_state
from unified_ckpt.planning.fingerprints import fingerprints
from unified_ckpt.source import Request

# An object, such as "optimizer 0", and for a model one entry of its state dict. Other objects are taken whole.
Item = tuple[str, str]
_WHOLE = ""


def stateful_loaders(accelerator: Any) -> list[Any]:
    return [loader for loader in accelerator._dataloaders if getattr(loader, "use_stateful_dataloader", False)]


def capture(accelerator: Any) -> dict[Item, Any]:
    """Views of the live state, not copies."""
    items: dict[Item, Any] = {}
    for name, owner in _owners(accelerator):
        entries = owner.state_dict() if name.startswith("model") else {_WHOLE: owner.state_dict()}
        items |= {(name, entry): value for entry, value in entries.items()}
    return items


def digests(items: Mapping[Item, Any]) -> dict[Item, bytes]:
    leaves = {item: tree_leaves(value) for item, value in items.items()}
    tensors = [leaf.detach() for found in leaves.values() for leaf in found if _has_fingerprint(leaf)]
    of_tensors = iter(fingerprints(tensors, [True] * len(tensors)))
    return {
        item: xxhash.xxh3_64_digest(
            repr(item).encode()
            + b",".join(next(of_tensors) if _has_fingerprint(leaf) else _bytes_of(leaf) for leaf in found)
        )
        for item, found in leaves.items()
    }


def restore(accelerator: Any, items: Mapping[Item, Any], request: Request) -> None:
    """Load the items over what the main process saved."""
    wanted = {"optimizer": request.optimizer, "scaler": request.optimizer, "scheduler": request.scheduler}
    for name, owner in _owners(accelerator):
        entries = {entry: value for (of, entry), value in items.items() if of == name}
        if not entries or not wanted.get(name.rpartition(" ")[0], True):
            continue
        if _WHOLE in entries:
            owner.load_state_dict(entries[_WHOLE])
        else:
            live = owner.state_dict()
            # What does not fit was refused, or left with a warning, when the main process's copy was loaded.
            fitting = {key: value for key, value in entries.items() if key in live and _fits(value, live[key])}
            owner.load_state_dict(fitting, strict=False)


def _owners(accelerator: Any) -> Iterator[tuple[str, Any]]:
    by_kind = {
        "model": map(unwrap, accelerator._models),
        "optimizer": accelerator._optimizers,
        "scheduler": accelerator._schedulers,
        "scaler": [accelerator.scaler] if accelerator.scaler is not None else [],
        "registered object": accelerator._custom_objects,
        "data loader": stateful_loaders(accelerator),
    }
    for kind, owners in by_kind.items():
        yield from ((f"{kind} {number}", owner) for number, owner in enumerate(owners))


def _fits(saved: Any, live: Any) -> bool:
    return getattr(saved, "shape", None) == getattr(live, "shape", None)


def _has_fingerprint(leaf: Any) -> bool:
    is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and leaf.layout == torch.strided and not leaf.is_meta and leaf.numel() > 0


def _bytes_of(leaf: Any) -> bytes:
    if leaf is None or isinstance(leaf, int | float | str):
        return repr(leaf).encode()
    # Objects that are no data, such as a scheduler's function, come from the program, which is the same on all ranks.
    with suppress(UnsupportedError):
        return b"" if isinstance(leaf, torch.Tensor) else small_state.encode(leaf, "state")
    return b""
