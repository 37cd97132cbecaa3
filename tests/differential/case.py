"""What is tried: a subject, such as an optimizer or a PEFT method, on one backend."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support import models
from tests.support.trainers import Samples

BACKENDS = ("ddp", "fsdp2", "zero1", "zero2", "zero3")


@dataclass(frozen=True)
class Subject:
    name: str
    # Arguments of TrainingArguments, over those of `program.DEFAULTS`.
    settings: dict = field(default_factory=dict)
    model: Callable = models.llama
    # Makes an optimizer from parameter groups and a learning rate. Without it, Trainer makes its own.
    optimizer: Callable | None = None
    # Makes a scheduler from the optimizer.
    scheduler: Callable | None = None
    data: Callable = Samples
    # Makes the evaluation data from its length.
    eval_data: Callable = Samples
    # Makes further callbacks.
    callbacks: Callable = list
    # The step whose checkpoint is resumed.
    stop: int = 2
    # Modules to import, or functions that import, before the ranks are forked. Without them the subject is skipped.
    needs: tuple = ()
    # "plain" is one process with no group.
    backends: tuple = BACKENDS
    # Whether training draws random numbers. Ranks get new streams on another rank count, so losses differ there.
    random: bool = False
    # Whether a shard's size or shape decides if its state is quantized or factored, so that no other shards suit it.
    state_follows_shard: bool = False
    # By backend, patterns for the files in which stock writes wrong values. Ours must exist, and may differ.
    wrong_in_stock: dict = field(default_factory=dict)
    # The backends on which the manual says that we refuse it before the first step.
    refused_on: tuple = ()

    def cases(self):
        return [Case(self, backend) for backend in self.backends]


@dataclass(frozen=True)
class Case:
    subject: Subject
    backend: str

    @property
    def name(self):
        return f"{self.subject.name} on {self.backend}"
