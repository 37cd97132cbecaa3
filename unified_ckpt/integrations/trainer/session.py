"""One call of `Trainer.train`: what it resumes from, and where it stands."""

from __future__ import annotations

import json
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import skip_first_batches
from transformers.trainer_utils import has_length

from unified_ckpt.adapters import job_for
from unified_ckpt.adapters.job import Job
from unified_ckpt.comm import RankGroup
from unified_ckpt.importers.huggingface.trainer import batch_by_epoch
from unified_ckpt.integrations import compatibility
from unified_ckpt.integrations.pacing import Pace, pace_of, set_pace
from unified_ckpt.integrations.parts import Parts, load_all
from unified_ckpt.integrations.patching import Patches
from unified_ckpt.integrations.trainer import batches, foreign_run
from unified_ckpt.integrations.trainer.data import LoaderInfo, Rest, draw_worker_seed
from unified_ckpt.integrations.trainer.position import Batch, Budget, DataPosition, continued
from unified_ckpt.options import Options
from unified_ckpt.source import Match, Request, Source

EPOCH_RNG = "rng/epoch"
# For the functions that Trainer calls without passing itself.
running: ContextVar[Session | None] = ContextVar("running", default=None)


class Span(NamedTuple):
    """An epoch in micro batches: those done before the checkpoint, in whole steps, and those left."""

    done: int
    left: int


def session_of(trainer: Any) -> Session | None:
    return getattr(trainer, "_unified_session", None)


def registered_parts(trainer: Any) -> dict[str, Any]:
    return getattr(trainer, "_unified_parts", {})


def saving_session(trainer: Any) -> Session | None:
    """The session, if it saves in our format."""
    session = session_of(trainer)
    return session if session and session.saves else None


class Session:
    def __init__(self, trainer: Any, options: Options | None) -> None:
        self.trainer, self.saves, self.options = trainer, options is not None, options or Options()
        if self.saves:
            self._require_hooks()
        self.comm = RankGroup(self.options.timeout)
        self.typed = batches.current(trainer)
        # The checkpoint being resumed, its Trainer section, and its state once it is loaded.
        self.source: Source | None = None
        self.saved: dict[str, Any] = {}
        self.match: Match | None = None
        # From the start of the current epoch or, in the epoch that was resumed, from the checkpoint.
        self.position: DataPosition | None = None
        self.loader_info: LoaderInfo | None = None
        self.epoch_rng = torch.get_rng_state()
        # Where config and tokenizer files are collected while a checkpoint is being saved.
        self.staging: str | None = None
        self.trial: Any = None
        self.begun = self.preempted = False
        self.until_begun = Patches()
        self.epochs: Any = None  # what steers a loop that has no method for an epoch
        self._reason: str | None = None

    def _require_hooks(self) -> None:
        compatibility.require("accelerate")
        if self.trainer.is_deepspeed_enabled:
            compatibility.require("deepspeed")

    def job(self) -> Job:
        trainer = self.trainer
        return job_for(trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler)

    @property
    def foreign_program(self) -> str | None:
        """The program whose run this one goes on with, if the checkpoint was converted from one."""
        return self.saved.get("joins")

    @property
    def keeps_only_best(self) -> bool:
        trainer = self.trainer
        return self.saves and trainer.args.save_total_limit == 1 and trainer.state.best_model_checkpoint is not None

    def resume_from(self, source: Source, saved: dict[str, Any]) -> Batch:
        """Returns the batch settings to train with."""
        self._require_hooks()
        self.source, self.saved = source, saved
        if not saved.get("batch") and has_length(self.trainer.train_dataset):
            saved["batch"] = batch_by_epoch(saved, len(self.trainer.train_dataset))
        if self.foreign_program:
            return self.typed
        if not saved.get("batch"):
            self.comm.warn(f"{source.path} does not record its batch settings. Taking them to be {self.typed}.")
            return self.typed
        before = Batch(**saved["batch"])
        typed = saved.get("typed", before[:2])
        # What auto_find_batch_size settled on is the most that is known to fit.
        fits = before.per_device if self.trainer.args.auto_find_batch_size else self.typed.per_device
        batch, self._reason = batches.choose(self.typed, before, typed, self.options.global_batch, fits)
        if batch != self.typed:
            self.comm.warn(f"Keeping the global batch of {before.total}: saved as {before}, resuming as {batch}.")
        return batch

    def plan(self, loader: Any, rounds: int | None, last_step: int, stretched: bool) -> DataPosition:
        """`rounds` and `last_step` are stock Trainer's micro batches in an epoch and steps in the run."""
        trainer, args = self.trainer, self.trainer.args
        self.match, self.begun = None, False  # auto_find_batch_size starts over from here
        batch, loader_info = batches.current(trainer), LoaderInfo(loader, trainer._train_batch_size)
        loader_info.portable = loader_info.portable and not stretched
        length = (
            len(loader_info.sampler)
            if loader_info.portable
            else None
            if rounds is None
            else trainer.num_examples(loader)
        )
        budget, samples = (
            Budget(args.max_steps, float(args.num_train_epochs)),
            loader_info.epoch_samples(batch.round, rounds),
        )
        position = DataPosition(batch, budget, last_step, samples, length, schedule_steps=last_step)
        if self.source is not None and self.foreign_program:
            position = foreign_run.position_from(position, self.source.catalog.step or 0)
            self._announce(position, position, loader_info)
        elif self.source is not None:
            record = self.saved.get("course")
            saved = DataPosition.from_record(record) if record else self._inferred(position, loader_info)
            position = continued(saved, position, loader_info.drop_last, loader_info.portable)
            self._keep_shuffle(loader_info)
            self._announce(saved, position, loader_info)
            if args.ignore_data_skip:
                position = replace(position, samples=0)
        self.position, self.loader_info = position, loader_info
        return position

    def request(self) -> Request:
        """What a resume restores. The generators follow later, where stock Trainer restores them."""
        options = self.options
        return Request(
            optimizer=options.load_optimizer_states,
            scheduler=not self.foreign_program,
            rng=False,
            strict=options.strict,
            optimizer_settings=options.optimizer_settings,
            rank_state=options.rank_state,
        )

    def load(self) -> None:
        if self.source is None or self.match is not None:
            return
        with self.comm.operation("resume"):
            job = self.job()
            with (
                foreign_run.own_schedule(self.comm, job, self.source, self.foreign_program)
                if self.foreign_program
                else nullcontext()
            ):
                parts = registered_parts(self.trainer)
                self.match = load_all(self.comm, job, parts, self.source, self.request())[None].match
        if self.position and self.position.rescaled:
            set_pace(job.scheduler, Pace(self.position.schedule_at, self.position.schedule_rate))

    def load_late(self, parts: Parts) -> None:
        """Parts that are registered after the load, but before the run has moved on from the checkpoint."""
        if parts and self.match is not None and self.trainer.state.global_step == self.match.source.catalog.step:
            load_all(self.comm, None, parts, self.match.source, self.request())

    def restore_rng(self) -> None:
        if self.match is not None:
            self.job().restore_rng(self.match)

    def span(self, resuming: bool) -> Span | None:
        """The length of the epoch that was resumed, or of a later one. None where Trainer's own is right."""
        assert self.position is not None and self.loader_info is not None
        position = self.position if resuming else replace(self.position, samples=0)
        if not (position.rescaled or (position.resized and self.loader_info.portable)):
            return None
        left = position.last_step * position.batch.accumulation
        if position.epoch_samples is not None:
            left = -(-position.samples_left(position.samples) // position.batch.round)
        return Span(position.steps_done * position.batch.accumulation, left)

    def begin_epoch(self, epoch: int, loader: Any, resuming: bool) -> Any:
        """Note where the epoch starts. Where it has a `span`, returns a loader over what is left of it."""
        assert self.position is not None and self.loader_info is not None
        if not resuming:
            moved = self.position.after(self.trainer.state.global_step - self.position.step)
            self.position = replace(moved, epoch=epoch, samples=0)
        position = self.position
        dealt = self.loader_info.portable and (position.resized or position.rescaled)
        if resuming and position.samples and self.match and EPOCH_RNG in self.match.states:
            # The order of the epoch may have been drawn from this state. Trainer sets the step's own after that.
            torch.set_rng_state(self.match.states[EPOCH_RNG])
        elif resuming:
            self.restore_rng()
        self.epoch_rng = torch.get_rng_state()
        if dealt and not (self.match and position.samples and EPOCH_RNG in self.match.states):
            # The ranks' own generators have parted ways, and all must draw the same order.
            self.epoch_rng = torch.Generator().manual_seed(self.trainer.args.seed + epoch).get_state()
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        if not dealt and self.loader_info.keeps_workers():
            # A resumed loader draws a seed for its new workers before it shuffles, so this one must draw too.
            draw_worker_seed()
        if dealt:
            return self.loader_info.dealt(position, self.epoch_rng)
        return self._skipped(loader, position) if position.rescaled else loader

    def record(self) -> dict[str, Any]:
        """What a checkpoint must hold, beside Trainer's own state, for the run to go on."""
        args, position = self.trainer.args, self.position
        if position is not None:
            position = position.after(self.trainer.state.global_step - position.step)
            # An overflow skips the scheduler's step but not Trainer's.
            pace = pace_of(self.job().scheduler)
            position = replace(position, schedule_at=pace.at) if pace else position
        return {
            "batch": (position.batch if position else batches.current(self.trainer))._asdict(),
            "typed": tuple(self.typed[:2]),
            "course": position and position.record(),
            "seeds": (args.seed, args.data_seed),
            "shuffle_seed": getattr(self.loader_info and self.loader_info.sampler, "initial_seed", None),
        }

    def _skipped(self, loader: Any, position: DataPosition) -> Any:
        trainer, (rounds, extra) = self.trainer, divmod(position.samples, position.batch.round)
        assert self.loader_info is not None
        if extra and self.loader_info.streamed and loader.num_workers <= 1:
            dataset, trainer.train_dataset = trainer.train_dataset, Rest(trainer.train_dataset, position.samples)
            try:
                return trainer.get_train_dataloader()
            finally:
                trainer.train_dataset = dataset
        if extra:
            self.comm.warn(f"This data loader can only skip whole batches, so {extra} samples are seen again.")
        return skip_first_batches(loader, rounds)

    def _inferred(self, fresh: DataPosition, loader_info: LoaderInfo) -> DataPosition:
        """The position of a stock checkpoint, which records steps alone."""
        state = json.loads(self.saved["state"])
        batch = Batch(**self.saved["batch"]) if self.saved.get("batch") else fresh.batch
        samples = fresh.dataset_length
        if batch == fresh.batch:
            samples = fresh.epoch_samples
        elif samples is not None and (loader_info.drop_last or batch.replicas > 1):
            samples += -(samples % batch.round) if loader_info.drop_last else -samples % batch.round
        last = state["max_steps"]
        start = replace(fresh, batch=batch, epoch_samples=samples, last_step=last, schedule_steps=last)
        return start.after(state["global_step"])

    def _keep_shuffle(self, loader_info: LoaderInfo) -> None:
        args, seed = self.trainer.args, self.saved.get("shuffle_seed")
        if seed is None or getattr(loader_info.sampler, "initial_seed", seed) == seed:
            return
        if (args.seed, args.data_seed) == self.saved["seeds"]:
            loader_info.sampler.initial_seed = seed
        else:
            self.comm.warn("The seed has changed, so the data is shuffled anew: this epoch repeats and skips samples.")

    def _announce(self, saved: DataPosition, position: DataPosition, loader_info: LoaderInfo) -> None:
        warn, path = self.comm.warn, self.source and self.source.path
        if saved.dataset_length != position.dataset_length:
            warn(
                f"The dataset had {saved.dataset_length} samples when {path} was saved, and has "
                f"{position.dataset_length} now. Its order has changed, so this epoch may repeat and skip samples."
            )
        if caveat := loader_info.caveat(saved.batch != position.batch):
            warn(f"The rest of this epoch may repeat and skip samples: {caveat}.")
        if position.step >= position.last_step:
            warn(
                f"{path} is at step {position.step} of {position.last_step}: this run has already finished, and "
                "nothing is trained. Raise max_steps or num_train_epochs to go on."
            )
        elif saved.batch.total != position.batch.total:
            warn(
                f"The global batch changes from {saved.batch.total} to {position.batch.total}, since "
                f"{self._reason or 'the batch size was lowered to fit'}. Going on from sample {position.samples} of "
                f"epoch {position.epoch}, with the remaining steps and the learning-rate schedule rescaled: the run "
                f"ends at step {position.last_step}, not {saved.last_step}."
            )
