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
    return _vote_of(session)(flag)


def barrier(session: Session) -> Callable[[], object]:
    """For a wait on the program's own code. On devices it is training's timeout that limits it, and not ours."""
    return partial(_vote_of(session), False)


def _vote_of(session: Session) -> Vote:
    if session.comm.size == 1:
        return bool
    if session not in _votes:
        _votes[session] = _choose_vote(session)
    return _votes[session]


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
