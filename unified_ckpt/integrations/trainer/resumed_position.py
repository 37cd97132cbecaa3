"""From the position that a checkpoint records to the one that today's run starts at, with what the user must know."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from unified_ckpt.integrations.trainer import foreign_run, trl_trainers
from unified_ckpt.integrations.trainer.data import LoaderInfo
from unified_ckpt.integrations.trainer.position import Batch, DataPosition, continued
from unified_ckpt.source import Source


@dataclass(frozen=True)
class ResumedCheckpoint:
    source: Source
    # Its Trainer section. See `Session.record`.
    section: dict[str, Any]
    # Why the run goes on with another global batch, if it does.
    why_batch_changes: str | None

    def start(self, fresh: DataPosition, loader: LoaderInfo, args: Any) -> tuple[DataPosition, list[str]]:
        """The position to start at and the warnings to give. `fresh` is the position of a run that resumes nothing."""
        if self.section.get("joins"):
            position = foreign_run.position_from(fresh, self.source.catalog.step or 0)
            return position, list(self._warnings(position, position, loader))
        record = self.section.get("course")
        saved = DataPosition.from_record(record) if record else self._position_of_stock(fresh, loader)
        position = continued(saved, fresh, loader.drop_last, loader.portable)
        if loader.length_group and self.section.get("length_group"):
            # Trainer takes it from one rank's share of the global batch, and another number gives another order.
            loader.length_group = self.section["length_group"]
        if loader.order_layout and (position.resized or position.rescaled):
            loader.order_layout = self.section.get("order_layout") or (saved.batch.per_device, saved.batch.replicas)
        if loader.repeats_prompts:
            trl_trainers.skip_shuffles(loader.sampler, position.epoch)
        warnings = list(self._warnings(saved, position, loader))
        seed = self.section.get("shuffle_seed")
        if seed is not None and loader.shuffle_seed not in (None, seed):
            if (args.seed, args.data_seed) == self.section["seeds"]:
                loader.shuffle_seed = seed
            else:
                warnings.append(
                    "The seed has changed, so the data is shuffled anew: this epoch repeats and skips samples."
                )
        return position, warnings

    def _position_of_stock(self, fresh: DataPosition, loader: LoaderInfo) -> DataPosition:
        """A stock checkpoint records steps alone."""
        state = json.loads(self.section["state"])
        batch = Batch(**self.section["batch"]) if self.section.get("batch") else fresh.batch
        samples = fresh.dataset_length
        if batch == fresh.batch:
            samples = fresh.epoch_samples
        elif samples is not None and loader.drop_last:
            samples -= samples % batch.micro_total
        elif samples is not None and batch.replicas > 1:
            samples += -samples % batch.micro_total  # Accelerate pads the last micro batch
        last = state["max_steps"]
        start = replace(fresh, batch=batch, epoch_samples=samples, last_step=last, schedule_steps=last)
        return start.after(state["global_step"])

    def _order_is_kept(self, loader: LoaderInfo) -> bool:
        """Whether a sampler whose order depends on the batch settings has been given those that it was saved with."""
        if loader.repeats_prompts and (record := self.section.get("generation")):
            saved = trl_trainers.Generation(*record["used"])
            return trl_trainers.generation_size(loader.sampler) == saved.batch_size
        return loader.portable and bool(loader.length_group and self.section.get("length_group"))

    def _warnings(self, saved: DataPosition, position: DataPosition, loader: LoaderInfo) -> Iterator[str]:
        path = self.source.path
        if saved.dataset_length != position.dataset_length:
            yield (
                f"The dataset had {saved.dataset_length} samples when {path} was saved, and has "
                f"{position.dataset_length} now. Its order has changed, so this epoch may repeat and skip samples."
            )
        resized = saved.batch != position.batch and not self._order_is_kept(loader)
        if caveat := loader.caveat(resized):
            yield f"The rest of this epoch may repeat and skip samples: {caveat}."
        if position.step >= position.last_step:
            yield (
                f"{path} is at step {position.step} of {position.last_step}: this run has already finished, and "
                "nothing is trained. Raise max_steps or num_train_epochs to go on."
            )
        elif saved.batch.total != position.batch.total:
            reason = self.why_batch_changes or "the batch size was lowered to fit"
            yield (
                f"The global batch changes from {saved.batch.total} to {position.batch.total}, since {reason}. "
                f"Going on from sample {position.samples} of epoch {position.epoch}, with the remaining steps and the "
                f"learning-rate schedule rescaled: the run ends at step {position.last_step}, not {saved.last_step}."
            )
