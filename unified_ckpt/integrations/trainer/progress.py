"""Follows a run through its data, epoch by epoch, and gives a resumed epoch the samples that it has left."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import skip_first_batches
from transformers import Trainer

from unified_ckpt.comm import RankGroup
from unified_ckpt.integrations.trainer import batches, streams
from unified_ckpt.integrations.trainer.data import POSITIONED, SPLIT_STREAM, LoaderInfo, RestOfStream, draw_worker_seed
from unified_ckpt.integrations.trainer.position import DataPosition, RunLength, ceil_div
from unified_ckpt.integrations.trainer.resumed_position import ResumedCheckpoint
from unified_ckpt.integrations.trainer.swift_loader import SwiftLoaderInfo, is_swifts


class EpochLength(NamedTuple):
    """An epoch in micro batches: those done before the checkpoint, in whole steps, and those left."""

    done: int
    left: int

    @property
    def total(self) -> int:
        return self.done + self.left


class Progress:
    """`micro_batches` and `last_step` are stock Trainer's counts of an epoch, if it has a length, and of the run."""

    def __init__(
        self, trainer: Any, comm: RankGroup, loader: Any, micro_batches: int | None, last_step: int, wrapped_later: bool
    ) -> None:
        self.trainer = trainer
        self.comm = comm
        kind = SwiftLoaderInfo if is_swifts(loader) else LoaderInfo
        self.loader_info = kind(loader, trainer._train_batch_size, wrapped_later)
        # As of the start or the end of the current epoch or, in the epoch that was resumed, as of the checkpoint.
        self.position = self._fresh_position(micro_batches, last_step)
        # The state of torch's generator from which this epoch's order was drawn.
        self.epoch_rng = torch.get_rng_state()
        # The checkpoint was saved after an epoch's last step, but before that epoch's `on_epoch_end` and evaluation.
        self.epoch_end_due = False
        self._first_step = 0
        # The step at which the current pass over a tracked stream began, if the pass is tracked.
        self._stream_step: int | None = None
        # A subclass that finds its own place in the data may move the dataset there.
        if getattr(type(trainer), "get_resumed_dataloader", None) is getattr(Trainer, "get_resumed_dataloader", None):
            processes, replicas = trainer.accelerator.num_processes, self.position.batch.replicas
            self.loader_info.track_stream(processes if trainer.accelerator.split_batches else min(processes, replicas))

    def _fresh_position(self, micro_batches: int | None, last_step: int) -> DataPosition:
        info, args = self.loader_info, self.trainer.args
        batch = batches.current(self.trainer)
        dataset_length: int | None
        if info.portable:
            dataset_length = len(info.sampler)
        else:
            dataset_length = None if micro_batches is None else self.trainer.num_examples(info.loader)
        return DataPosition(
            batch=batch,
            budget=RunLength(args.max_steps, float(args.num_train_epochs)),
            last_step=last_step,
            epoch_samples=info.epoch_samples(batch.micro_total, micro_batches),
            dataset_length=dataset_length,
            schedule_steps=last_step,
        )

    def resume(self, checkpoint: ResumedCheckpoint) -> None:
        args = self.trainer.args
        self.position, warnings = checkpoint.start(self.position, self.loader_info, args)
        self._first_step = self.position.step
        for warning in warnings:
            self.comm.warn(warning)
        if args.ignore_data_skip:
            self.position = replace(self.position, samples=0)
        else:
            self.epoch_end_due = checkpoint.section.get("epoch_end_due", False)

    @property
    def is_at_checkpoint(self) -> bool:
        """Whether no step has been taken since the run began or resumed."""
        return self.trainer.state.global_step == self._first_step

    @property
    def first_epoch(self) -> int:
        """If an epoch's end is due, the loop enters that epoch, finds no batch, and goes on to the end."""
        return self.position.epoch - 1 if self.epoch_end_due else self.position.epoch

    def start(self, epochs: int) -> tuple[int, int]:
        """Where Trainer's loop must enter a run of this many epochs: the epoch, and the steps that it has behind it."""
        position = self.position
        if position.step >= position.last_step:
            return epochs, 0
        # Trainer stops at an epoch that has no batch, unless it has skipped some.
        return self.first_epoch, 1 if self.epoch_end_due else position.steps_done

    def epoch_length(self, resuming: bool) -> EpochLength | None:
        """Of the epoch that is resumed, or of a later one. None where Trainer's own count is right."""
        position = self.position if resuming else replace(self.position, samples=0)
        accumulation = position.batch.accumulation
        if resuming and self.epoch_end_due:
            return EpochLength(done=accumulation, left=0)
        if not (position.rescaled or self._deals_samples):
            return None
        if position.epoch_samples is None:
            left = position.last_step * accumulation
        else:
            left = ceil_div(position.samples_left(position.samples), position.batch.micro_total)
        return EpochLength(position.steps_done * accumulation, left)

    @property
    def _deals_samples(self) -> bool:
        """Whether we give each rank its samples, since Trainer's loader would group them in other steps."""
        return self.loader_info.portable and (self.position.resized or self.position.rescaled)

    def begin_epoch(self, epoch: int, loader: Any, resuming: bool, order_is_saved: bool, stream: Any) -> Any:
        """Returns the loader to train on. Where the epoch has an `epoch_length`, it gives only what is left.

        `order_is_saved` says that torch's generator is as it was when the saved run began this epoch.
        `stream` is what `stream_record` gave that run.
        """
        if self.epoch_end_due:
            return _NoBatches()
        if not resuming:
            self.position = replace(self._now(), epoch=epoch, samples=0)
        self.epoch_rng = torch.get_rng_state()
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        if self._deals_samples:
            if not order_is_saved:
                # The ranks' own generators have parted ways, and all must draw the same order.
                self.epoch_rng = torch.Generator().manual_seed(self.trainer.args.seed + epoch).get_state()
            return self.loader_info.rest_of_epoch(self.position, self.epoch_rng)
        if self.loader_info.keeps_workers():
            # A resumed loader draws a seed for its new workers before it shuffles, so this one must draw too.
            draw_worker_seed()
        if (tracked := self._tracked_stream(loader, stream)) is not None:
            return tracked
        return self._skip_samples(loader) if self.position.rescaled else loader

    def end_epoch(self, control: Any) -> None:
        # Trainer also ends an epoch when it stops in the middle of one, which a longer run would go on with.
        cut_short = control.should_training_stop and not control.should_epoch_stop
        self.position = self._now() if cut_short else self._now().at_epoch_end()
        self.epoch_end_due = False

    def to_save(self) -> tuple[DataPosition, bool]:
        """The position to resume from, and whether the end of the epoch before it is still due."""
        position = self._now()
        if position.step == self.position.step:
            return position, self.epoch_end_due
        if self.trainer.control.should_epoch_stop:
            position = position.at_epoch_end()
        return position, position.samples == 0

    def stream_record(self) -> dict[str, Any] | None:
        """This rank's position in a stream that has a state."""
        if self.loader_info.stream is None or self._stream_step is None:
            return None
        steps = self.trainer.state.global_step - self._stream_step
        return self.loader_info.stream.record(steps * self.position.batch.accumulation)

    def _tracked_stream(self, loader: Any, record: dict[str, Any] | None) -> Any:
        """The loader for this epoch, or None if the position in it cannot be kept."""
        info, position, stream = self.loader_info, self.position, self.loader_info.stream
        self._stream_step = None
        if info.stream_obstacle and position.samples:
            self.comm.warn(streams.replay_notice(info.stream_obstacle))
        if stream is None or loader is not info.loader:
            return None
        if position.samples == 0:
            stream.from_start()
        else:
            saved = stream.usable(record)
            if saved is None:
                self._warn_of_replay(record)
            if stream.ranks > 1 and position.samples % position.batch.micro_total:
                return None  # the ranks would each have to begin inside a batch
            loader = stream.resumed(saved, position.samples)
            setattr(loader, POSITIONED, True)
        self._stream_step = self.trainer.state.global_step
        return loader

    def _warn_of_replay(self, record: dict[str, Any] | None) -> None:
        reason = "it is split among other workers or ranks now" if record else "the checkpoint has no position for it"
        self.comm.warn(streams.replay_notice(reason))
        info = self.loader_info
        other_workers = record and max(record["workers"], 1) != max(info.loader.num_workers, 1)
        if other_workers or (info.splits_stream and (record or self.position.resized)):
            self.comm.warn(f"The rest of this epoch may repeat and skip samples: {SPLIT_STREAM}.")

    def _now(self) -> DataPosition:
        return self.position.after(self.trainer.state.global_step - self.position.step)

    def _skip_samples(self, loader: Any) -> Any:
        trainer, done = self.trainer, self.position.samples
        whole_batches, extra = divmod(done, self.position.batch.micro_total)
        if extra and self.loader_info.streamed and loader.num_workers <= 1:
            dataset = trainer.train_dataset
            trainer.train_dataset = RestOfStream(dataset, done)
            try:
                return trainer.get_train_dataloader()
            finally:
                trainer.train_dataset = dataset
        if extra:
            self.comm.warn(f"This data loader can only skip whole batches, so {extra} samples are seen again.")
        return skip_first_batches(loader, whole_batches)


class _NoBatches(list):
    """An empty loader. Unlike a list, it takes attributes."""
