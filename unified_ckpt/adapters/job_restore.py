"""A planned load of one job: its weights, modules, optimizer and schedule."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from unified_ckpt.adapters import first_values, regrouping, schedule
from unified_ckpt.adapters.model_record import record_of
from unified_ckpt.adapters.optimizers import settings
from unified_ckpt.adapters.optimizers.restore import OptimizerRestore
from unified_ckpt.conventions import sections
from unified_ckpt.errors import some
from unified_ckpt.fragment import Fragment, Key, OptimizerInfo, cast_into
from unified_ckpt.source import Match, advise

if TYPE_CHECKING:
    from unified_ckpt.adapters.job import Job


class JobRestore:
    """A `Restore`."""

    def __init__(self, job: Job, match: Match) -> None:
        self.job, self.match = job, match
        request, states = match.request, match.states
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.sparse_buffers = job.module_states.sparse_names()
        misfits = job.module_states.misfits(states)
        self._saved = OptimizerInfo(**states[sections.OPTIMIZER]) if sections.OPTIMIZER in states else None
        self._regrouping: regrouping.Regrouping | None = None
        self._optimizer: OptimizerRestore | None = None
        # A fresh optimizer may as well have a fresh schedule, where none was saved.
        self._schedule = (
            request.scheduler and job.scheduler is not None and (request.optimizer or sections.SCHEDULER in states)
        )
        if request.optimizer and job.optimizer is not None:
            misfits += self._plan_optimizer()
        if self._schedule and (misfit := schedule.misfit(job.scheduler, states.get(sections.SCHEDULER))):
            misfits.append(misfit)
            self._schedule = False
        if self._schedule and (change := schedule.change_of_class(job.scheduler, states[sections.SCHEDULER])):
            self.warnings.append(f"{change} It goes on from that state, as in stock.")
        (self.problems if request.strict else self.warnings).extend(misfits)
        self._check_covers_failed_load()

    def begin(self) -> list[Fragment]:
        job, names = self.job, self.match.names
        job.begin_load()
        resized = job.resize_as_expected()
        fragments = [replace(weight, key=Key(names[weight.key.name])) for weight in job.weight_fragments(names)]
        job.mark_half_loaded()
        record = record_of(job.module)
        record.half_filled.update(names)
        record.optimizer_half_filled |= self._optimizer is not None
        job.zero_padding(names)
        if self._regrouping:
            self._regrouping.apply()
            job.forget_tensors()
        elif resized and self._optimizer:
            self._optimizer = OptimizerRestore(job.live_optimizer(), self.match, job.scheduler)
        return fragments + (self._optimizer.begin() if self._optimizer else [])

    def finish(self) -> None:
        job, match = self.job, self.match
        if self._optimizer:
            self._optimizer.finish()
            job.forget_tensors()  # an optimizer's own `load_state_dict` replaces its groups
            self._enter_train_mode()
            regrouping.inherit(record_of(job.module), match.states.get(sections.SETUP))
        job.finish_load(match)
        first_values.inherit(record_of(job.module), match)
        job.module_states.restore(match.states)
        if self._schedule:
            self._restore_schedule()
        if match.request.rng:
            job.restore_rng(match)

    def _check_covers_failed_load(self) -> None:
        """Bytes are verified where they land, so a load that met damage has left some in the job."""
        record = record_of(self.job.module)
        left = sorted(record.half_filled - self.match.names.keys())
        if record.optimizer_half_filled and self._optimizer is None and self.job.optimizer is not None:
            left.insert(0, "the optimizer's state")
        if left:
            self.problems.append(
                f"A load that failed has changed {some(left)}, which this one would leave as it is. "
                "Build the model and the optimizer anew, and load into those."
            )

    def _plan_optimizer(self) -> list[str]:
        """Returns the misfits."""
        job, match = self.job, self.match
        if self._saved is None:
            advice = advise(match.request.spelling.without_optimizer, "To start the optimizer afresh, {}.")
            self.problems.append(f"It holds no optimizer state.{advice}")
            return []
        setup = job.note_setup()
        if wanted := regrouping.target(setup, match.states.get(sections.SETUP), self._saved):
            self._regrouping = job.plan_regrouping(setup, wanted)
        if self._regrouping and (changes := self._regrouping.describe()):
            self.warnings.append(changes)
        self._optimizer = OptimizerRestore(job.live_optimizer(self._regrouping), match, job.scheduler)
        self.problems += self._optimizer.problems
        self.warnings += self._optimizer.warnings
        return self._optimizer.misfits

    def _enter_train_mode(self) -> None:
        """A schedule-free optimizer's `eval()` moves the tensors that it steps, and `train()` moves them back.

        If those are masters, the model's own weights never follow, so they must be the ones of training.
        """
        job = self.job
        if job.layout() == self.match.source.catalog.layout:
            return
        live = job.live_optimizer()
        has_masters = any(flat_param.has_master for flat_param in live.flat_params)
        evaluating = any(flat_param.group.get("train_mode") is False for flat_param in live.flat_params)
        if not (has_masters and evaluating and callable(getattr(live.optimizer, "train", None))):
            return
        with live.owners[0].params_listed():
            live.optimizer.train()
        for weight in job.weight_fragments(self.match.names):
            if weight.working is not None:
                cast_into(weight.working, weight.data)

    def _restore_schedule(self) -> None:
        job, match = self.job, self.match
        examples = [name and match.names.get(name) for name in job.group_examples()]
        if self._regrouping:
            regrouping.fit_lambdas(job.scheduler, len(examples))
        schedule.restore(job.scheduler, match.states, examples, self._saved.group_of() if self._saved else {})
        if self._regrouping:
            regrouping.fit_lambdas(job.scheduler, len(getattr(job.scheduler, "base_lrs", examples)))
        if self._optimizer and any(factor != 1 for factor in self._optimizer.lr_factors):
            settings.rescale_schedule(job.scheduler, self._optimizer.lr_factors)
