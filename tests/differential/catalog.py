"""All the cases."""

from tests.differential import adapters, loops, optimizers
from tests.differential.case import BACKENDS

GROUPS = {
    "Trainer's optimizers": optimizers.TRAINER_VALUES,
    "Optimizer libraries": optimizers.LIBRARIES,
    "PEFT methods": adapters.METHODS,
    "Training loops": loops.SUBJECTS,
}


def _in_rounds(subjects):
    """Each round has every subject once, on the next backend, so a sweep that is cut short has seen them all."""
    for round_number in range(len(BACKENDS)):
        for number, subject in enumerate(subjects):
            cases = subject.cases()
            if round_number < len(cases):
                yield cases[(number + round_number) % len(cases)]


CASES = list(_in_rounds([subject for subjects in GROUPS.values() for subject in subjects]))
