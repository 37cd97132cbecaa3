"""A Trainer checkpoint: the fragments, with a normal model folder around them."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from transformers.trainer_callback import ExportableState

from unified_ckpt.adapters.job import Job
from unified_ckpt.adapters.pytorch import unwrap
from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import folder_names, sections
from unified_ckpt.conventions.model_config import TRAINER_STATE
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.exporters import model_folder
from unified_ckpt.exporters.outputs import Output
from unified_ckpt.exporters.stock_guard import guard_outputs
from unified_ckpt.format.manifest import MANIFEST, save_ids
from unified_ckpt.fragment import Catalog
from unified_ckpt.integrations.common import check_at_start, saving_operation
from unified_ckpt.integrations.parts import contents_of
from unified_ckpt.integrations.trainer import folders, hub, model_files, subclasses, votes
from unified_ckpt.integrations.trainer.local_copy import LocalCopy
from unified_ckpt.integrations.trainer.session import Session
from unified_ckpt.loading.load import load
from unified_ckpt.manager.managed_save import Target
from unified_ckpt.manager.manager import CheckpointManager
from unified_ckpt.manager.registry import registry, settle
from unified_ckpt.manager.search import Locator
from unified_ckpt.options import CONFIG
from unified_ckpt.saving import adopted
from unified_ckpt.saving.save import Contents
from unified_ckpt.storage import Store, open_store

# In the Trainer section: the last step at which a durable save was begun.
DURABLE_STEP = "durable_step"


def run_folder(session: Session, trial: Any = None) -> Store:
    trainer, remote = session.trainer, session.options.remote_dir
    local = trainer._get_output_dir(trial=trial)
    if remote is None:
        return open_store(local)
    return open_store(remote) if trial is None else open_store(remote).child(os.path.basename(local))


def begin(session: Session) -> None:
    """The last thing before the first callback, once Trainer has built the job and read its state."""
    session.until_begun.undo()
    if session.source is not None and session.match is None:
        _warn_of_skipped_load(session)
        session.load()
    _find_best_again(session)
    if session.saves:
        _check(session)
    if session.fast:
        session.fast.begin()
    session.begun = True


def _warn_of_skipped_load(session: Session) -> None:
    """An override that does nothing is a common way to get a new optimizer. But under DeepSpeed, stock has loaded."""
    if session.options.load_optimizer_states and not session.trainer.is_deepspeed_enabled:
        session.comm.warn(
            f"{type(session.trainer).__name__} has not called Trainer's _load_optimizer_and_scheduler. The optimizer "
            f'and the schedule are restored all the same. For a new optimizer, set "load_optimizer_states" to false '
            f"in {CONFIG}."
        )


def _check(session: Session) -> None:
    """Refuse, before the first step, a run whose first save would fail."""
    comm, options = session.comm, session.options
    with comm.operation("the check before training"):
        job = session.job()
        catalog = check_at_start(comm, job, options, frozen_base(comm, job), {})
        by_owner = subclasses.writes_own_model_files(session.trainer)
        if comm.rank == 0 and options.save_model_weights and not by_owner:
            model_folder.model_outputs(unwrap(job.module), catalog)
        if by_owner and not options.save_model_weights:
            comm.warn(
                f"{type(session.trainer).__name__} or its model writes model files of its own. With save_model_weights "
                "off it is given no weights, so those files may be empty. A resume does not need them."
            )
        for part in contents_of(comm, session.parts()).values():
            check_at_start(comm, cast(Job, part.adapter), options, (), {})
        if session.trainer.args.save_strategy != "no" or options.remote_dir:
            manager = folders.run_manager(comm, run_folder(session, session.trial))
            manager.check_folder()
            manager.begin()
            if options.remote_dir:
                _warn_of_remote_dir(session, manager)


def _warn_of_remote_dir(session: Session, manager: CheckpointManager) -> None:
    """The program's own code looks for checkpoints, and for its files in them, where stock would have put them."""
    place = manager.root.location
    if session.source is None and not manager.locator.finds_nothing(None):
        session.comm.warn(
            f"This run starts afresh, although {place} holds earlier saves. A script that looks for them in "
            'output_dir finds none. To go on from the newest, set the option "auto_resume".'
        )
    if "://" in place and (method := subclasses.keeper_of_own_state(session.trainer)):
        session.comm.warn(
            f"{method} may keep state in a checkpoint's folder. A resume gives it a URL in {place}, where code for "
            "local files finds nothing. Hand that state to trainer.register_for_checkpointing instead."
        )


def save_checkpoint(session: Session, trial: Any) -> None:
    trainer, comm, args, options = session.trainer, session.comm, session.trainer.args, session.options
    step = trainer.state.global_step
    name = folder_names.trainer_folder(step)
    local = os.path.join(trainer._get_output_dir(trial=trial), name)
    if trainer.hp_search_backend is None and trial is None:
        trainer.store_flos()
    twin = session.fast.begin_durable(step) if session.fast else None
    by_owner = options.save_model_weights and subclasses.writes_own_model_files(trainer)
    # Whether a subclass may write into the local folder. With `remote_dir`, its files are then uploaded.
    has_files = by_owner or subclasses.keeper_of_own_state(trainer) is not None
    with saving_operation(comm, f"the save of {name}"), tempfile.TemporaryDirectory() as staging:
        settle()
        root, watch = run_folder(session, trial), adopted.Watch(local) if comm.rank == 0 else None
        best_step = comm.defer(trainer.state.best_global_step, lambda steps: steps[0])
        # A callback may be there on some ranks only.
        any_reader = comm.defer(subclasses.reader_of_the_folder(trainer), lambda found: next(filter(None, found), None))
        _call_the_savers(session, local, None if by_owner else staging)
        if has_files:
            comm.barrier()  # any rank may be writing
        _note_best(session, root, name, best_step())
        job, state = session.job(), _exported_state(trainer)
        theirs = watch.written() if watch and (has_files or not options.remote_dir) else []

        def derive(catalog: Catalog) -> list[Output]:
            outputs = [*model_files.description_outputs(staging), Output.of_bytes(TRAINER_STATE, state.encode())]
            if not args.save_only_model:
                outputs += [guard for guard in guard_outputs() if guard.name not in theirs]
            uploads = map(watch.output, theirs) if watch and options.remote_dir else ()
            return list({output.name: output for output in (*uploads, *outputs)}.values())

        # The copy among the fragments is the one that a resume reads, so it can never be from another save.
        record = {sections.TRAINER: {"state": state, **session.record(), DURABLE_STEP: step}}
        states = {**(record if comm.rank == 0 else {}), **session.data_sections()}
        main = Contents(job, states, not args.save_only_model, frozen_base(comm, job), step, derive)
        if watch and not options.remote_dir:
            main.adopted = watch.digests(theirs)
        if options.save_model_weights and not by_owner:
            _add_weight_files(main, unwrap(job.module))
        parts = contents_of(comm, session.parts(), optimizer=not args.save_only_model)
        best = os.path.basename(trainer.state.best_model_checkpoint or name)
        manager = folders.run_manager(comm, root, args.save_total_limit, spared=[best])
        # Beside a fast folder, the copies are for that.
        chosen = options.model_copy(update={"peer_copies": 0}) if options.local_dir else options
        manager.save(Target(name), {None: main, **parts}, chosen, twin)
    reader = any_reader()
    waits_for = reader or ("the upload of the model's files" if options.remote_dir and has_files else None)
    if waits_for:
        if options.async_save and registry.first_time(waits_for):
            comm.warn(f"Training waits for each background save, since {waits_for} needs the whole folder.")
        settle()
    if not options.remote_dir:
        if reader:
            since_saved = adopted.Watch(local) if comm.rank == 0 else None
            wait_for_all = votes.barrier(session)
            wait_for_all()  # or another rank's callback could write before the watch begins
            session.after_callbacks = partial(_list_changes, since_saved, wait_for_all)
        if args.push_to_hub:
            settle()
            hub.push_checkpoint(trainer, local)
    elif waits_for:
        copy = LocalCopy(comm, local, root.child(name), watch)
        copy.prepare(download=reader is not None)
        session.after_callbacks = copy.finish
    else:
        open_store(local).tidy()


def _list_changes(watch: adopted.Watch | None, wait_for_all: Callable[[], object]) -> None:
    """The model's files are the framework's own, and its callbacks may rewrite or delete them, on any rank."""
    wait_for_all()
    if watch is None:
        return
    written, deleted = watch.written(), watch.deleted()
    if written or deleted:
        adopted.relist(open_store(watch.folder), watch.digests(written), deleted)


def _add_weight_files(contents: Contents, model: Any) -> None:
    listing, others = partial(model_folder.model_outputs, model), contents.derive
    if model_folder.has_adapters(model):
        # PEFT may compute an entry from the live model, which cannot wait for the background.
        contents.derive = lambda catalog: listing(catalog) + others(catalog)
    else:
        contents.weight_files = listing


def load_best(session: Session) -> bool:
    """Load the best checkpoint's weights, unless it is a stock one that stock Trainer can load."""
    comm, path = session.comm, session.trainer.state.best_model_checkpoint
    with comm.operation("load_best_model_at_end"):
        locator = Locator(comm, path)
        if not locator.holds_unified(None) and (session.source is None or session.source.format == "unified"):
            return False
        weights_only = dataclasses.replace(session.request(), optimizer=False, scheduler=False, progress=False)
        load(comm, session.job(), locator.newest(), weights_only)
    return True


def _find_best_again(session: Session) -> None:
    """The best checkpoint so far may be in a bucket or on another node, or have moved with the run's folder."""
    if session.source and (recorded := json.loads(session.saved["state"]).get("best_model_checkpoint")):
        with session.comm.operation("the search for the best checkpoint"):
            places = run_folder(session, session.trial).path(os.path.basename(recorded)), recorded
            found = [place for place in places if exists(session, place)]
            session.trainer.state.best_model_checkpoint = found[0] if found else None
            if not found:
                session.comm.warn(
                    f"The best checkpoint so far, {recorded}, is gone. Its metric of "
                    f"{session.trainer.state.best_metric} is still the one to beat. Unless a later checkpoint does, "
                    "load_best_model_at_end has nothing to load, and the run ends with its last weights."
                )


def keep_only_best(session: Session) -> None:
    """What `save_total_limit=1` means at the end of a run that has a best checkpoint."""
    with session.comm.operation("the end of training"):
        root = run_folder(session, session.trial)
        best = os.path.basename(session.trainer.state.best_model_checkpoint)
        folders.run_manager(session.comm, root).keep_only(best)


def _call_the_savers(session: Session, folder: str, staging: str | None) -> None:
    """With `staging`, Trainer's own versions of these write nothing into the folder, but a subclass's may."""
    trainer = session.trainer
    if staging is None:
        session.save_model = model_files.write_with_whole_weights
    else:
        session.save_model = lambda *_, **__: model_files.write_description(session, staging)
    try:
        os.makedirs(folder, exist_ok=True)
        # Rank 0 has noted what the folder holds, and no rank enters stock's collectives unless all do.
        session.comm.barrier()
        trainer.save_model(folder, _internal_call=True)
        if not trainer.args.save_only_model:
            trainer._save_optimizer_and_scheduler(folder)
            trainer._save_scaler(folder)
            trainer._save_rng_state(folder)
    finally:
        session.save_model = None


def _note_best(session: Session, root: Store, saving: str, step: int | None) -> None:
    state = session.trainer.state
    best = folder_names.trainer_folder(step or 0)
    if step and (best == saving or exists(session, root.path(best))):
        state.best_model_checkpoint = root.path(best)


def exists(session: Session, folder: str) -> bool:
    """Whether a save into the folder has finished."""
    locator = Locator(session.comm, folder)
    names = locator.entries(locator.root)
    return MANIFEST in names or (bool(names) and not save_ids(names))


def _exported_state(trainer: Any) -> str:
    export_callbacks(trainer)
    return json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n"


def export_callbacks(trainer: Any) -> None:
    exported: dict[str, list[Any]] = {}
    for callback in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(callback, ExportableState):
            exported.setdefault(type(callback).__name__, []).append(callback.state())
    trainer.state.stateful_callbacks |= {name: states if states[1:] else states[0] for name, states in exported.items()}


def frozen_base(comm: RankGroup, job: Job) -> list[str]:
    """A PEFT model's frozen weights, but for those that its adapter files need. Of others, the quantized ones."""
    model: Any = unwrap(job.module)
    if not model_folder.has_adapters(model):
        return job.quantized_names()
    if job.shards_parameters and any(config.is_prompt_learning for config in model.peft_config.values()):
        raise UnsupportedError(
            "PEFT runs the prompt encoder to save it, which one rank cannot do while the encoder is sharded. "
            "Use ZeRO-2 or DDP for prompt learning."
        )
    needed = comm.broadcast(model_folder.adapter_names(model, job.describe()) if comm.rank == 0 else None)
    return [name for name in job.frozen_names() if name not in needed]
