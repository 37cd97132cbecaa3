"""Trainer's SIGTERM checkpoint, taken by all ranks together at the next step boundary."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from unified_ckpt.comm.routes import Route
from unified_ckpt.integrations.patching import Patches
from unified_ckpt.integrations.trainer.session import Session, saving_session

# Finds whether a flag is set on any rank.
Vote = Callable[[bool], bool]
_votes: weakref.WeakKeyDictionary[Session, Vote] = weakref.WeakKeyDictionary()


def install(patches: Patches, callback_class: type) -> None:
    # At these points DeepSpeed has already stepped, or a batch has been taken, and Trainer has not counted it.
    for event in ("on_step_begin", "on_pre_optimizer_step", "on_epoch_end"):
        patches.wrap(callback_class, event, _not_now)
    patches.wrap(callback_class, "on_step_end", _at_step_end)


def _not_now(original: Callable[..., Any], callback: Any, *args: Any, **kwargs: Any) -> Any:
    return None if saving_session(callback.trainer) else original(callback, *args, **kwargs)


def _at_step_end(
    original: Callable[..., Any], callback: Any, args: Any, state: Any, control: Any, **kwargs: Any
) -> Any:
    if not (callback.jit_manager and (session := saving_session(callback.trainer))):
        return original(callback, args, state, control, **kwargs)
    if _any_rank(session, callback.jit_manager.is_checkpoint_requested):
        callback.jit_manager.is_checkpoint_requested = False
        session.preempted = True
        control.should_save, control.should_training_stop = False, True
        callback.trainer._save_checkpoint(callback.trainer.model, trial=None)
    return None


def _any_rank(session: Session, flag: bool) -> bool:
    """This runs at every step, so it is a collective: a message through the store costs time for each rank."""
    if session.comm.size == 1:
        return flag
    if session not in _votes:
        _votes[session] = _choose_vote(session)
    return _votes[session](flag)


def _choose_vote(session: Session) -> Vote:
    comm = session.comm
    with comm.operation("the first check for a SIGTERM"):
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
