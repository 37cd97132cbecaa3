"""All the cases."""

from tests.differential import adapters, loops, optimizers

GROUPS = {
    "Trainer's optimizers": optimizers.TRAINER_VALUES,
    "Optimizer libraries": optimizers.LIBRARIES,
    "PEFT methods": adapters.METHODS,
    "Training loops": loops.SUBJECTS,
}
CASES = [case for subjects in GROUPS.values() for subject in subjects for case in subject.cases()]
