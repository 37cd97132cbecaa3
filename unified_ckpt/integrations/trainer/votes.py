"""Whether a flag is set on any rank, cheaply enough to ask at every step."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from unified_ckpt.comm.routes import Route
from unified_ckpt.integrations.trainer.session import Session

Vote = Callable[[bool], bool]
_votes: weakref.WeakKeyDictionary[Session, Vote] = weakref.WeakKeyDictionary()


def any_rank(session: Session, flag: bool) -> bool:
    """It is a collective, since a message through the store costs time for each rank."""
    if session.comm.size == 1:
        return flag
    if session not in _votes:
        _votes[session] = _choose_vote(session)
    return _votes[session](flag)


def _choose_vote(session: Session) -> Vote:
    comm = session.comm
    with comm.operation("the first step's end"):
        links = comm.device_links()
        if route := links.route(0, range(comm.size)):
            return partial(_vote_on_devices, route, links.device)
        return partial(_vote_on_host, comm.host_group())


def _vote_on_devices(route: Route, device: torch.device, flag: bool) -> bool:
    votes = torch.tensor([flag], dtype=torch.uint8, device=device)
    route.merge(votes)
    route.broadcast(votes)
    return bool(votes.item())


def _vote_on_host(group: Any, flag: bool) -> bool:
    votes = torch.tensor([flag], dtype=torch.int32, device="cpu")
    group.allreduce([votes]).wait()
    return bool(votes.item())
