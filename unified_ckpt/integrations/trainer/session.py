"""One call of `Trainer.train`: its options, and the checkpoint that it resumes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_utils import has_length

from unified_ckpt.adapters import job_for
from unified_ckpt.adapters.job import Job
from unified_ckpt.comm import RankGroup
from unified_ckpt.conventions import sections
from unified_ckpt.errors import CorruptCheckpointError, StorageError
from unified_ckpt.importers.huggingface.trainer import batch_by_epoch
from unified_ckpt.integrations import compatibility, pacing
from unified_ckpt.integrations.parts import Parts, load_all
from unified_ckpt.integrations.patching import Patches
from unified_ckpt.integrations.trainer import batches, foreign_run, trl_trainers
from unified_ckpt.integrations.trainer.position import Batch, DataPosition
from unified_ckpt.integrations.trainer.progress import Progress
from unified_ckpt.integrations.trainer.resumed_position import ResumedCheckpoint
from unified_ckpt.loading.load import prepare
from unified_ckpt.options import CONFIG, FLAG, Options
from unified_ckpt.source import Match, Request, Source, Spelling

if TYPE_CHECKING:
    from unified_ckpt.integrations.trainer.fallback import Fallback
    from unified_ckpt.integrations.trainer.fast_saves import FastSaves

# The section that holds `Session.epoch_rng`.
EPOCH_RNG = "rng/epoch"
# The one that holds a stream's position. Like the generators, of which it has the workers', it differs by rank.
STREAM = "rng/stream"
# For the functions that Trainer calls without passing itself.
running: ContextVar[Session | None] = ContextVar("running", default=None)


def session_of(trainer: Any) -> Session | None:
    return getattr(trainer, "_unified_session", None)


def registered_parts(trainer: Any) -> dict[str, Any]:
    return getattr(trainer, "_unified_parts", {})


def saving_session(trainer: Any) -> Session | None:
    """The session, if it saves in our format."""
    session = session_of(trainer)
    return session if session and session.saves else None


class Session:
    """What the hooks share during one `train()`. With `options` of None it saves as stock does, but may resume ours."""

    def __init__(self, trainer: Any, options: Options | None) -> None:
        self.trainer = trainer
        self.saves = options is not None
        self.options = options or Options()
        if self.saves:
            self._require_hooks()
        self.comm = RankGroup(self.options.timeout)
        # The batch settings in the user's arguments. A resumed run may train with others.
        self.configured_batch = batches.current(trainer)
        self.configured_generation = trl_trainers.Generation.of(trainer)
        # The checkpoint being resumed, its Trainer section, and its state once it is loaded.
        self.source: Source | None = None
        self.saved: dict[str, Any] = {}
        self.match: Match | None = None
        # What goes back to an older one if the load meets damage, and what then tells Trainer's loop where to start.
        self.fallback: Fallback | None = None
        self.steer_loop: Callable[[], None] = lambda: None
        # Where the run stands in its data, once Trainer has built the loader.
        self.progress: Progress | None = None
        # While a checkpoint is being saved, what stands in for stock Trainer's `save_model`. It gets that first.
        self.save_model: Callable[..., None] | None = None
        # What is left to do for the last checkpoint, once the callbacks have had it.
        self.after_callbacks: Callable[[], None] | None = None
        # Set if the run has a `local_dir`.
        self.fast: FastSaves | None = None
        # The trial of a hyperparameter search.
        self.trial: Any = None
        # Whether the job is built and loaded, and the patches that last until then.
        self.begun = False
        self.until_begun = Patches()
        self.rng_restored = False
        # Whether a SIGTERM ended the run.
        self.preempted = False
        # Under Transformers before 5.3, what stands in for the training loader.
        self.steered_loader: Any = None
        self._why_batch_changes: str | None = None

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

    @property
    def epoch_rng(self) -> torch.Tensor:
        """The state of torch's generator from which this epoch's order was drawn."""
        return self.progress.epoch_rng if self.progress else torch.get_rng_state()

    def parts(self) -> dict[str, Any]:
        """What is saved and loaded with the model: what the user has registered, and TRL's moving reference."""
        registered = registered_parts(self.trainer)
        reference = trl_trainers.moving_reference(self.trainer)
        if reference is None or any(part is reference for part in registered.values()):
            return registered
        return {trl_trainers.REFERENCE: reference} | registered

    @contextmanager
    def resuming(self, source: Source, saved: dict[str, Any]) -> Iterator[None]:
        """Take `source`, whose Trainer section is `saved`, to resume from, with batch settings that suit it."""
        self._require_hooks()
        self.source, self.saved = source, saved
        batch = self._resumed_batch(source, saved)
        generation = self.configured_generation
        if generation:
            if has_length(self.trainer.train_dataset):
                trl_trainers.count_prompts(len(self.trainer.train_dataset), saved)
            if saved.get("batch") and not (self._why_batch_changes or self.foreign_program):
                generation, batch = trl_trainers.resumed_generation(generation, self.configured_batch, batch, saved)
        if batch != self.configured_batch:
            before = Batch(**saved["batch"])
            self.comm.warn(f"Keeping the global batch of {before.total}: saved as {before}, resuming as {batch}.")
        with batches.applied(self.trainer, batch), trl_trainers.applied(self.trainer, generation):
            yield

    def _resumed_batch(self, source: Source, saved: dict[str, Any]) -> Batch:
        configured = self.configured_batch
        if not saved.get("batch") and has_length(self.trainer.train_dataset):
            saved["batch"] = batch_by_epoch(saved, len(self.trainer.train_dataset))
        if self.foreign_program:
            return configured
        if not saved.get("batch"):
            self.comm.warn(f"{source.path} does not record its batch settings. Taking them to be {configured}.")
            return configured
        before = Batch(**saved["batch"])
        configured_before = saved.get("typed", (before.per_device, before.accumulation))
        # What auto_find_batch_size settled on is the most that is known to fit.
        fits = before.per_device if self.trainer.args.auto_find_batch_size else configured.per_device
        policy = self.options.global_batch
        batch, self._why_batch_changes = batches.choose(configured, before, configured_before, policy, fits)
        return batch

    def plan(self, loader: Any, micro_batches: int | None, last_step: int, sequence_parallel: bool) -> Progress:
        """Find where the run starts. The counts are stock Trainer's: of one epoch, and of the whole run."""
        # auto_find_batch_size starts over from here.
        self.match = None
        self.begun = False
        self._counts = loader, micro_batches, last_step, sequence_parallel
        self.progress = Progress(self.trainer, self.comm, loader, micro_batches, last_step, sequence_parallel)
        if self.source is not None:
            self.progress.resume(ResumedCheckpoint(self.source, self.saved, self._why_batch_changes))
        return self.progress

    def plan_again(self) -> Progress:
        """For another checkpoint."""
        progress = self.plan(*self._counts)
        self.steer_loop()
        return progress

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
            spelling=Spelling.as_keys_of(CONFIG if self.saves else f"{CONFIG}, with {FLAG} on"),
        )

    def load(self) -> None:
        while self.source is not None and self.match is None:
            try:
                self._load()
            except (CorruptCheckpointError, StorageError) as damage:
                if self.fallback is None:
                    raise
                self.fallback.go_back(damage)

    def load_weights_early(self, warns: bool) -> None:
        """Where stock Trainer loads them, before the job is built. `load` reads them again, with all the checks."""
        assert self.source is not None
        # As in stock, what fits is taken: the model is not yet wrapped, and a subclass may still add to it.
        request = replace(self.request(), optimizer=False, scheduler=False, progress=False, strict=False)
        with self.comm.operation("resume"):
            weights = prepare(self.comm, job_for(self.trainer.model), self.source, request)
            if not warns:
                weights.warnings.clear()
            weights.fill()
            weights.finish()
        weights.mark_whole()

    def _load(self) -> None:
        assert self.source is not None
        with self.comm.operation("resume"):
            job = self.job()
            schedule: AbstractContextManager[None] = nullcontext()
            if self.foreign_program:
                schedule = foreign_run.own_schedule(self.comm, job, self.source, self.foreign_program)
            with schedule:
                parts = self._parts_to_load(self.source)
                self.match = load_all(self.comm, job, parts, self.source, self.request())[None].match
        if self.progress is None or job.scheduler is None:
            return
        position = self.progress.position
        if not (self.foreign_program or self.options.load_optimizer_states):
            self._start_optimizer_afresh(job, self.match, position)
        if position.rescaled:
            pacing.set_pace(job.scheduler, pacing.Pace(position.schedule_at, position.schedule_rate))

    def _parts_to_load(self, source: Source) -> dict[str, Any]:
        parts, name = dict(self.parts()), trl_trainers.REFERENCE
        # The user did not ask for it, so its absence from a stock or an earlier checkpoint refuses nothing.
        if name in parts and name not in source.parts and name not in registered_parts(self.trainer):
            del parts[name]
            self.comm.warn(
                f"{source.path} does not hold the reference model, which sync_ref_model had moved. "
                "It starts again from the weights that it was built with."
            )
        return parts

    def load_late(self, parts: Parts) -> None:
        """Parts that are registered after the load, but before the run has moved on from the checkpoint."""
        if parts and self.match is not None and self.trainer.state.global_step == self.match.source.catalog.step:
            load_all(self.comm, None, parts, self.match.source, self.request())

    def _start_optimizer_afresh(self, job: Job, match: Match, position: DataPosition) -> None:
        """The run goes on from its step, so the new optimizer takes that step's learning rate."""
        if sections.SCHEDULER in match.states:
            pacing.apply_last_rates(job.scheduler, job.param_groups() or [])
        else:
            pacing.fast_forward(job.scheduler, int(position.schedule_at))

    def restore_rng(self) -> None:
        self.rng_restored = True
        if self.match is not None:
            self.job().restore_rng(self.match)

    def begin_epoch(self, epoch: int, loader: Any, resuming: bool) -> Any:
        """Set the generator that the epoch's order may be drawn from, and return the loader to train the epoch on."""
        assert self.progress is not None
        saved_rng = None
        if resuming and self.progress.position.samples and self.match:
            saved_rng = self.match.states.get(EPOCH_RNG)
        if saved_rng is not None:
            # Trainer sets the step's own state once the order has been drawn.
            torch.set_rng_state(saved_rng)
        elif resuming:
            self.restore_rng()
        stream = self.match.states.get(STREAM) if resuming and self.match else None
        return self.progress.begin_epoch(epoch, loader, resuming, saved_rng is not None, stream)

    def data_sections(self) -> dict[str, Any]:
        """This rank's small state for the order of the data."""
        if self.progress is None or self.progress.loader_info.stream is None:
            return {EPOCH_RNG: self.epoch_rng}
        return {EPOCH_RNG: self.epoch_rng, STREAM: self.progress.stream_record()}

    def end_epoch(self, control: Any) -> None:
        """Just before the callbacks' `on_epoch_end`."""
        assert self.progress is not None
        if self.source is not None and self.progress.is_at_checkpoint:
            # With no step left in this epoch, Trainer has neither set the generators nor cleared a restored flag.
            self.restore_rng()
            control.should_save = False
        self.progress.end_epoch(control)

    def record(self) -> dict[str, Any]:
        """The Trainer section: what a checkpoint must hold, beside Trainer's own state, for the run to go on."""
        args, configured = self.trainer.args, self.configured_batch
        section = {
            "batch": batches.current(self.trainer)._asdict(),
            "typed": (configured.per_device, configured.accumulation),
            "course": None,
            "seeds": (args.seed, args.data_seed),
            "shuffle_seed": None,
            "generation": trl_trainers.generation_record(self.trainer, self.configured_generation),
        }
        if self.progress is None:
            return section
        position, epoch_end_due = self.progress.to_save()
        # An overflow skips the scheduler's step but not Trainer's.
        if pace := pacing.pace_of(self.job().scheduler):
            position = replace(position, schedule_at=pace.at)
        return section | {
            "batch": position.batch._asdict(),
            "course": position.record(),
            "shuffle_seed": self.progress.loader_info.shuffle_seed,
            "length_group": self.progress.loader_info.length_group,
            "order_layout": self.progress.loader_info.order_layout,
            "epoch_end_due": epoch_end_due,
        }
