"""Names for optimizer state that torch stored by number."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.geometry import Shape
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.state import Named, is_opaque, same_start

Groups = list[list[str]]
# Whether a group's parameter at some place can be the one with this name.
Fits = Callable[[int, int, str], bool]
_MOST_WAYS = 20_000


def name_state(
    named: Named,
    saved: dict[str, Any],
    live: Groups | None,
    masters: Sequence[Sequence[Lazy]] | None = None,
    ordered: bool = True,
) -> bool:
    """Put a torch optimizer's state dict into `named`, if its parameters can be told apart. Returns whether.

    The evidence, best first: names in the file; the groups of the job that loads, which are what torch itself goes
    by; the one way to fill the groups in module order, if the weights are `ordered`; and shapes or masters that fit
    one weight only. Whatever is taken must agree with the shapes and the masters.
    """
    groups, state = saved["param_groups"], saved["state"]
    order = [name for name, weight in named.weights.items() if weight.role != "buffer"]
    spelling = {plain_name(name): name for name in order}
    spelling |= {plain_name(alias): name for alias, name in named.aliases.items() if name in named.weights}
    shapes = [[shape_in_state(state.get(number, {})) for number in group["params"]] for group in groups]
    sizes = list(map(len, shapes))
    fits = _by_shape(named, shapes) if masters is None else _by_master(named, masters)

    def checked(proposal: Sequence[Sequence[Any]] | None) -> Groups | None:
        """The proposed names as the weights spell them, if they fit. Either side may have empty groups."""
        filled = [names for names in proposal or [] if names]
        if list(map(len, filled)) != [size for size in sizes if size]:
            return None
        spelt = iter([spelling.get(plain_name(str(name)), "") for name in names] for names in filled)
        found = [next(spelt) if size else [] for size in sizes]
        places = [(group, place, name) for group, names in enumerate(found) for place, name in enumerate(names)]
        return found if all(name and fits(group, place, name) for group, place, name in places) else None

    found = (
        checked([group.get("param_names", group["params"]) for group in groups])
        or checked(live)
        or (ordered and _only_interleaving(order, sizes, fits))
        or _only_matches(order, sizes, fits)
    )
    if found:
        named.groups = [{**group, "params": names} for group, names in zip(groups, found)]
        named.state = {
            name: state.get(number, {})
            for group, names in zip(groups, found)
            for number, name in zip(group["params"], names)
        }
    return bool(found)


def _by_shape(named: Named, shapes: list[list[Shape | None]]) -> Fits:
    return lambda group, place, name: shapes[group][place] in (None, named.weights[name].tensor.shape)


def _by_master(named: Named, masters: Sequence[Sequence[Lazy]]) -> Fits:
    return cache(lambda group, place, name: same_start(masters[group][place], named.weights[name].tensor, 1024))


def shape_in_state(state: dict[str, Any]) -> Shape | None:
    """The shape of the parameter that has this optimizer state, if the state tells."""
    shapes = [value.shape for slot, value in state.items() if isinstance(value, Lazy) and slot != "step"]
    largest = max(shapes, key=lambda shape: (math.prod(shape), len(shape)), default=None)
    return None if is_opaque(state, largest) else largest


def _only_matches(order: list[str], sizes: list[int], fits: Fits) -> Groups | None:
    """None unless just one name fits each place."""
    groups: Groups = [[] for _ in sizes]
    for group, size in enumerate(sizes):
        for place in range(size):
            fitting = [name for name in order if fits(group, place, name)]
            if len(fitting) != 1:
                return None
            groups[group] += fitting
    return groups


def _only_interleaving(order: list[str], sizes: list[int], fits: Fits) -> Groups | None:
    """Deal the names, in order, to the groups or to none (frozen). None unless exactly one deal fits."""
    # For each count of names in each group: the deal that led there, or None if several did. A deal is a chain of
    # (earlier deal, group, name).
    deals: dict[tuple[int, ...], tuple[Any, ...] | None] = {(0,) * len(sizes): ()}
    for number, name in enumerate(order):
        after: dict[tuple[int, ...], tuple[Any, ...] | None] = {}
        for counts, deal in deals.items():
            # The name may be frozen only if enough are left after it to fill the groups.
            may_skip = sum(sizes) - sum(counts) < len(order) - number
            moves = [(counts, deal)] if may_skip else []
            for group, count in enumerate(counts):
                if count < sizes[group] and fits(group, count, name):
                    taken = (*counts[:group], count + 1, *counts[group + 1 :])
                    moves.append((taken, None if deal is None else (deal, group, name)))
            for reached, how in moves:
                after[reached] = None if reached in after else how
        if len(deals := after) > _MOST_WAYS:
            return None
    deal = deals.get(tuple(sizes))
    if deal is None:
        return None
    groups: Groups = [[] for _ in sizes]
    while deal:
        deal, group, name = deal
        groups[group].insert(0, name)
    return groups
