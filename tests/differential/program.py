"""The program that each rank runs, and the trace that it leaves."""

import shutil
from dataclasses import dataclass, field

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import unified_ckpt
from tests.differential import files, state
from tests.support import models, releases
from tests.support.trainers import arguments, assert_backend

GLOBAL_BATCH = 6
DEFAULTS = {
    "max_steps": 4,
    "gradient_accumulation_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "logging_nan_inf_filter": False,
    "remove_unused_columns": False,
    "label_names": ["labels"],
    "prediction_loss_only": True,
}


@dataclass(frozen=True)
class Run:
    """One call of `Trainer.train`."""

    name: str
    switch: bool
    # The run whose checkpoint this one resumes.
    resumes: "Run | None" = None


@dataclass
class Trace:
    """What a user could see of a run. The first four are lists of (step, value)."""

    losses: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)
    events: list = field(default_factory=list)
    # By step, the contents of each checkpoint's files other than those of optimizer, scheduler and generators.
    files: dict = field(default_factory=dict)
    # The lengths of the four lists when the checkpoint that will be resumed was saved.
    saved_at: dict = field(default_factory=dict)
    # With the switch on: the whole state as it was saved or as it was restored, and what of it is bound to its shards.
    state: dict | None = None
    bound_to_shards: list = field(default_factory=list)
    # The message if the run was refused before it began, and whether the weights were left alone.
    refusal: str | None = None
    untouched: bool = True


SERIES = ("losses", "rates", "evaluations", "events")


class _Tracer(TrainerCallback):
    def __init__(self, trainer, run, stop):
        self.trainer, self.run, self.stop, self.trace = trainer, run, stop, Trace()
        call_event = trainer.callback_handler.call_event

        def traced(event, args, trainer_state, *rest, **keywords):
            self.trace.events.append((trainer_state.global_step, event))
            return call_event(event, args, trainer_state, *rest, **keywords)

        trainer.callback_handler.call_event = traced

    def on_train_begin(self, args, trainer_state, control, **_):
        if self.run.switch and self.run.resumes:
            self.trace.state = state.whole_state(self.trainer)

    def on_step_begin(self, args, trainer_state, control, optimizer, **_):
        self.trace.rates.append((trainer_state.global_step + 1, [float(g["lr"]) for g in optimizer.param_groups]))

    def on_log(self, args, trainer_state, control, logs, **_):
        if "loss" in logs:
            self.trace.losses.append((trainer_state.global_step, logs["loss"]))

    def on_evaluate(self, args, trainer_state, control, metrics, **_):
        self.trace.evaluations.append((trainer_state.global_step, metrics["eval_loss"]))

    def on_save(self, args, trainer_state, control, **_):
        if trainer_state.global_step == self.stop and not self.run.resumes:
            self.trace.saved_at = {name: len(getattr(self.trace, name)) for name in SERIES}
            if self.run.switch:
                self.trace.state = state.whole_state(self.trainer)
                self.trace.bound_to_shards = state.bound_to_shards(self.trainer)


def _trainer_class(subject):
    class SubjectTrainer(Trainer):
        def create_optimizer(self, *args, **kwargs):
            if subject.optimizer is None or self.optimizer is not None:
                return super().create_optimizer(*args, **kwargs)
            groups = [{"params": group["params"]} for group in models.two_groups(self.model) if group["params"]]
            self.optimizer = subject.optimizer(groups, self.args.learning_rate)
            return self.optimizer

        def create_scheduler(self, num_training_steps, optimizer=None):
            if subject.scheduler is None or self.lr_scheduler is not None:
                return super().create_scheduler(num_training_steps, optimizer)
            self.lr_scheduler = subject.scheduler(optimizer or self.optimizer)
            return self.lr_scheduler

    return SubjectTrainer


def _model(subject, resuming):
    """What a script would build again. Trainable weights are then moved, so that only a load can make them right."""
    unset_hf_deepspeed_config()  # an earlier run's, which would shard the model as it is built
    model = models.build(subject.model, 1)
    if resuming:
        with torch.no_grad():
            for param in model.parameters():
                if param.requires_grad:
                    param.add_(0.25)
    return model


def _trainer(case, run, folder, ranks):
    subject = case.subject
    model = _model(subject, resuming=run.resumes is not None)
    settings = DEFAULTS | {"save_steps": subject.stop} | subject.settings
    batch = GLOBAL_BATCH // ranks
    settings |= {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}
    args = arguments(folder, case.backend, unified_checkpoint=run.switch, gathers_weights=True, **settings)
    trainer = _trainer_class(subject)(
        model=model,
        args=args,
        train_dataset=subject.data(),
        eval_dataset=subject.eval_data(GLOBAL_BATCH),
        callbacks=subject.callbacks(),
    )
    trainer.remove_callback(PrinterCallback)
    if not trainer.is_deepspeed_enabled and releases.before(transformers="5.5.4"):
        trainer.accelerator.gradient_accumulation_steps = 1  # some releases would divide the gradients twice
    return trainer


def train(case, run, root, rank, ranks):
    """On one rank. A resumed run starts in a folder of its own, as if its predecessor had been killed after a save."""
    folder, stop = root / run.name, case.subject.stop
    if run.resumes and rank == 0:
        shutil.copytree(root / run.resumes.name / f"checkpoint-{stop}", folder / f"checkpoint-{stop}")
    _barrier()
    trainer = _trainer(case, run, folder, ranks)
    tracer = _Tracer(trainer, run, stop)
    trainer.add_callback(tracer)
    before = state.trainable_weights(trainer.model)
    try:
        trainer.train(resume_from_checkpoint=run.resumes is not None)
    except (unified_ckpt.MismatchError, unified_ckpt.UnsupportedError) as error:
        if tracer.trace.events:
            raise
        tracer.trace.refusal = str(error)
        tracer.trace.untouched = not state.differences(state.trainable_weights(trainer.model), before)
        return tracer.trace
    assert_backend(trainer, case.backend)
    _barrier()
    if rank == 0:
        unread = case.subject.wrong_in_stock.get(case.backend, ())
        tracer.trace.files = files.of_run(folder, stop if run.resumes else 0, unread)
    return tracer.trace


def _barrier():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
