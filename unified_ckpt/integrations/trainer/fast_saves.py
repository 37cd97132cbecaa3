"""Trainer's saves to `local_dir`. They hold only what a resume reads, and training never fails because of one."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from unified_ckpt.adapters.job import Job
from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import folder_names, sections
from unified_ckpt.errors import CheckpointError, OptionError, UnsupportedError, some
from unified_ckpt.format.reader import UnifiedSource
from unified_ckpt.fragment import MOMENT, Catalog
from unified_ckpt.integrations.common import check_at_start, saving_operation
from unified_ckpt.integrations.parts import contents_of
from unified_ckpt.integrations.patching import Original, Patches
from unified_ckpt.integrations.trainer import folders, saving, subclasses
from unified_ckpt.integrations.trainer.session import Session
from unified_ckpt.integrations.trainer.votes import any_rank
from unified_ckpt.manager.fast_folder import FastFolder
from unified_ckpt.manager.fast_room import FastRoom
from unified_ckpt.manager.managed_save import Target
from unified_ckpt.manager.manager import Twin
from unified_ckpt.manager.places import Places
from unified_ckpt.manager.registry import registry
from unified_ckpt.saving.background import OPTIONAL
from unified_ckpt.saving.save import Contents
from unified_ckpt.storage import LocalStore, open_store

# A fast save starts right after a collective, so a rank that keeps the others waiting this long has died.
_MOST_WAIT_SECONDS = 60.0
# After an exception, a peer may be dead, and the launcher cannot restart the job until this process has ended.
_GRACE_SECONDS = 3.0
_EXACT = {"save_master_weights": True, "optimizer_precision": "exact"}


def for_session(session: Session) -> FastSaves | None:
    options = session.options
    # A `train()` that failed may have left one. It would expire the save that this one finds, and read what it loads.
    registry.make_way(OPTIONAL)
    if options.local_dir is None:
        if "local_save_steps" in options.model_fields_set:
            session.comm.warn("local_save_steps has no effect without local_dir.")
        return None
    if options.local_dir.startswith("$"):
        raise OptionError(
            f"local_dir is {options.local_dir}, which the shell has not expanded, as happens between single quotes. "
            "Give the folder's own path."
        )
    local_dir = open_store(options.local_dir)
    if not isinstance(local_dir, LocalStore):
        raise OptionError(f"local_dir must be a folder on each node, such as /dev/shm/run, not {options.local_dir}.")
    if session.trainer.hp_search_backend is not None:
        session.comm.warn("local_dir is not used, since each trial of a hyperparameter search starts afresh.")
        return None
    if method := subclasses.keeper_of_own_state(session.trainer):
        raise UnsupportedError(
            f"{method} may keep state in a checkpoint's folder, which a save to local_dir does not hold. "
            "Leave local_dir out, or hand that state to trainer.register_for_checkpointing instead."
        )
    with session.comm.operation("the check of local_dir"):
        return FastSaves(session, FastFolder(folders.run_manager(session.comm, saving.run_folder(session)), local_dir))


class FastSaves:
    """Those of one `train()`. All ranks call each method together."""

    def __init__(self, session: Session, folder: FastFolder) -> None:
        self.session, self.folder = session, folder
        timeout = min(session.options.timeout, _MOST_WAIT_SECONDS)
        changed = {"async_save": True, "gather_optimizer": False, "timeout": timeout, **_EXACT}
        self.options, self._comm = session.options.model_copy(update=changed), RankGroup(timeout)
        # How many were "saved", "skipped" and "failed".
        self.counts: Counter[str] = Counter(saved=0, skipped=0, failed=0)
        # Whether the resume has looked into the fast folder.
        self._searched = False
        # None while the job makes no fast saves. Until the first, it goes by a guess of the optimizer's size.
        self._room: FastRoom | None = None
        self._room_is_guessed = True
        # The last step that was considered for a fast save, and the last at which a durable one was begun.
        self._step = self._durable_step = 0
        # Whether a kill cut that durable save short.
        self._owes_durable = False

    @contextmanager
    def during_training(self) -> Iterator[None]:
        trainer, patches = self.session.trainer, Patches()
        trainer.fast_saves = self.counts
        # On the instance, since a subclass's method need not call Trainer's.
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._after_step)
        try:
            yield
        except BaseException:
            if pending := registry.unsettled(OPTIONAL):
                pending.ends_within(_GRACE_SECONDS)
            raise
        finally:
            patches.undo()
        self._end()

    def places(self) -> Places:
        self._searched = True
        return self.folder.places()

    def begin(self) -> None:
        """Once the job is loaded."""
        session, comm, source = self.session, self.session.comm, self.session.source
        self._step = self._durable_step = session.trainer.state.global_step
        self._room, self._room_is_guessed = None, True
        registry.make_way(OPTIONAL)  # auto_find_batch_size starts over within one `train()`
        resumed_id, keep = "", []
        with comm.operation("the check of local_dir"):
            if isinstance(source, UnifiedSource) and self.folder.holds(source.store):
                resumed_id, keep = source.manifest.id, [source.store.parent()[1]]
                self._durable_step = session.saved[saving.DURABLE_STEP]
                path = self.folder.durable.root.path(folder_names.trainer_folder(self._durable_step))
                self._owes_durable = self._durable_step > 0 and not saving.exists(session, path)
            elif source is None or not self.folder.durable.has_resumed():
                self._durable_step = 0
            self.folder.start(resumed_id)
        with self._without_fast_saves_on_failure():
            deleted = self.folder.make_ready(keep)
            if deleted and not self._searched:
                where = self.folder.root.location
                comm.warn(f"Deleted {some(deleted)} in {where}, since this job was not asked to take the newest save.")
            self._check_room()

    def begin_durable(self, step: int) -> Twin | None:
        """Called as a durable save begins. If a fast one is due and can be made from the same snapshot, that one."""
        self._durable_step, self._owes_durable = step, False
        options = self.session.options
        if not self.session.begun and registry.first_time("a loop without fast saves"):
            self._comm.warn(f"{type(self.session.trainer).__name__} has a loop of its own, so local_dir is not used.")
        same_bytes = not self.session.trainer.args.save_only_model and options.model_dump(include=set(_EXACT)) == _EXACT
        # Under a cap, the two writers would share buffers, and the fast one would go at the slow one's pace.
        if not (options.async_save and same_bytes and options.async_memory is None and self._takes_turn()):
            return None
        return Twin(self.folder.manager(), self.options, self._check_mount, self._note_failure)

    def collect(self) -> None:
        """Wait for the last save, and count it."""
        if pending := registry.unsettled(OPTIONAL):
            pending.wait()
            if pending.error is None:
                self._count("saved")
            else:
                self._note_failure(pending.error)

    def _after_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Trainer calls this after each step, and again at the end of each epoch."""
        trainer = self.session.trainer
        if self._owes_durable and trainer.state.global_step > self._step:
            trainer.control.should_save = True
        # A blocking durable save goes first. No step is trained meanwhile, and a resume can then never skip it.
        result = original(*args, **kwargs)
        if not self._durable_is_coming() and self._takes_turn():
            try:
                self._save()
            except CheckpointError as error:
                # If its thread has started, that fails too, and is counted.
                if registry.unsettled(OPTIONAL) is None:
                    self._note_failure(error)
        # What follows the last step, such as a subclass's load of the best model, may change the tensors.
        if trainer.control.should_training_stop:
            self.collect()
        return result

    def _durable_is_coming(self) -> bool:
        """Whether Trainer will save this step at the end of its epoch, and then call again."""
        progress = self.session.progress
        return self.session.trainer.args.save_strategy == "epoch" and progress is not None and progress.to_save()[1]

    def _takes_turn(self) -> bool:
        """Whether to save now. Each step is considered once."""
        trainer = self.session.trainer
        step, considered, self._step = trainer.state.global_step, self._step, trainer.state.global_step
        # A run that resumed at its last step would end without the durable save of it.
        is_last = step >= trainer.state.max_steps and trainer.args.save_strategy != "no"
        # A resume may have lost a node, and with it copies that only a new save brings back.
        is_due = step % self.options.local_save_steps == 0 or (
            self._room_is_guessed and self.session.source is not None
        )
        if self._room is None or step == considered or is_last or not is_due:
            return False
        pending = registry.unsettled(OPTIONAL)
        if any_rank(self.session, pending is not None and not pending.ends_within(0)):
            if self._count("skipped"):
                self._comm.warn(
                    f"The fast save of step {step} is skipped, since the last is still being written "
                    f"({self.counts['skipped']} so far). If that is common, raise local_save_steps."
                )
            return False
        self.collect()
        if self._room_is_guessed:
            self._room_is_guessed = False
            with self._without_fast_saves_on_failure():
                self._check_room()
        return self._room is not None

    def _save(self) -> None:
        session, comm, trainer = self.session, self._comm, self.session.trainer
        step = trainer.state.global_step
        trainer.store_flos()
        with saving_operation(comm, f"the fast save of step {step}"):
            self._check_mount()
            job = session.job()
            states, record = session.data_sections(), {**session.record(), saving.DURABLE_STEP: self._durable_step}
            if comm.rank == 0:
                states[sections.TRAINER] = {"state": _compact_state(trainer), **record}
            main = Contents(job, states, omit=saving.frozen_base(comm, job), step=step)
            models = {None: main, **contents_of(comm, session.parts())}
            self.folder.manager(comm).save(Target(folder_names.trainer_folder(step)), models, self.options)

    def _note_failure(self, error: Exception) -> None:
        if self._count("failed"):
            self._comm.warn(f"A fast save has failed ({self.counts['failed']} so far). Training goes on. {error}")

    def _count(self, outcome: str) -> bool:
        """Whether to say so: the first time, the tenth, the hundredth and so on."""
        self.counts[outcome] += 1
        return str(self.counts[outcome]).rstrip("0") == "1"

    def _check_room(self) -> None:
        session, comm = self.session, self.session.comm
        job = session.job()
        jobs = [cast(Job, part.adapter) for part in contents_of(comm, session.parts()).values()]
        catalogs = [check_at_start(comm, job, self.options, saving.frozen_base(comm, job), {})]
        catalogs += [check_at_start(comm, part, self.options, (), {}) for part in jobs]
        size = sum(info.nbytes for catalog in catalogs for info in catalog.tensors.values())
        size += _moments_to_come(catalogs[0]) if self._room_is_guessed else 0
        # A slow durable save still holds its snapshot while the next fast one is taken.
        snapshots = 2 if session.options.async_save else 1
        self._room = FastRoom(comm, self.folder.root, size, self.options.peer_copies, snapshots)
        self._room.check()

    def _check_mount(self) -> None:
        assert self._room is not None
        self._room.check_again()

    @contextmanager
    def _without_fast_saves_on_failure(self) -> Iterator[None]:
        comm = self.session.comm
        with comm.operation("the check of local_dir"):
            try:
                with comm.attempt():
                    yield
            except CheckpointError as error:
                self._room = None
                comm.warn(f"This job makes no fast saves, only durable ones. {error}")

    def _end(self) -> None:
        """After `train()` has returned, and so after the last durable save has committed."""
        session, comm, trainer = self.session, self.session.comm, self.session.trainer
        self.collect()
        self._room = None
        if self.counts["skipped"] or self.counts["failed"]:
            comm.warn("Fast saves: " + ", ".join(f"{count} {what}" for what, count in self.counts.items()) + ".")
        step = trainer.state.global_step
        can_go_on = not trainer.args.save_only_model or step >= trainer.state.max_steps
        if session.preempted or not session.begun:
            return
        if self._durable_step == step and can_go_on and not self._owes_durable:
            with comm.operation("the end of training"):
                self.folder.free()
        elif self.counts["saved"]:
            comm.warn(f"{self.folder.root.location} is kept, since no durable save holds step {step}.")


def _compact_state(trainer: Any) -> str:
    """The log's history grows with each step, and `asdict` and indenting would both walk it in Python."""
    saving.export_callbacks(trainer)
    state = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
    try:
        return json.dumps(state, default=dataclasses.asdict)
    except TypeError:
        raise UnsupportedError(
            "Trainer's state holds a value that JSON cannot, such as a tensor that was passed to `log`."
        ) from None


def _moments_to_come(catalog: Catalog) -> int:
    """An optimizer makes its state in its first step. The guess is Adam's, with two values for each weight."""
    if catalog.slots(MOMENT):
        return 0
    return 2 * sum(info.nbytes for info in catalog.weights().values() if info.role == "parameter")
