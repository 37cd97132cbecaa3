"""The sections of small state: their names, and the fields of those that several programs fill."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unified_ckpt.fragment import OWNED
from unified_ckpt.source import Source

OPTIMIZER = "optimizer"  # the fields of an `OptimizerInfo`
OPTIMIZER_HINTS = "optimizer/hints"  # the fields of `Hints`
SETUP = "optimizer/setup"  # how the run has changed its groups and its frozen layers
GRAD_SCALER = "grad_scaler"  # the state dict of torch's scaler
SCHEDULER = "scheduler"
LOSS_SCALE = "loss_scale"
ENGINE = "engine"  # a DeepSpeed engine's counters
CLIENT_STATE = "client_state"
TRAINER = "trainer"
ACCELERATE = "accelerate"
SAVED_ALONE = "accelerate/alone"  # how many processes the job had, where the main one saved alone
NOTES = "notes"  # what an importer said of the files that the checkpoint was converted from
REPLICAS = "replicas"  # the parameters whose copies differed among the ranks, and by how much
RNG = "rng/"  # a prefix: one section for each generator
EXTRA = "extra/"  # a prefix: one section for each module that has `get_extra_state`

# A reader must not pass over these, so they need version 2 of the format.
OWNED_OPTIMIZER = OWNED + "optimizer"  # the fields of `OwnedState`
RANK_OPTIMIZER = OWNED + "optimizer/rank"  # a rank's own `OptimizerInfo`, where the ranks' differ
OWNED_PACKED = OWNED + "optimizer/packed"  # only says that the optimizer's section holds packed state
OWNED_SCHEDULER = OWNED + "scheduler"  # only says that the scheduler's section stands for live objects
OWNED_SCALER = OWNED + "scaler"  # the state dict of a scaler that has its own
OWNED_MODULE = OWNED + "module/"  # a prefix: what a module adds to its state dict
OWNED_SPARSE = OWNED + "sparse/"  # a prefix: one section for each sparse buffer

# Fields of DeepSpeed's dynamic loss scaler: what changes in a run, and what comes from the config.
SCALER_PROGRESS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")
SCALER_SETTINGS = ("scale_factor", "scale_window", "min_scale", "delayed_shift", "consecutive_hysteresis")


def names_under(prefix: str, states: Mapping[str, Any]) -> list[str]:
    """The modules or buffers that have a section with this prefix."""
    return [name.removeprefix(prefix) for name in states if name.startswith(prefix)]


def ranks_of_job(source: Source) -> int:
    """More than the checkpoint has files for, if the main process saved alone."""
    alone = source.section(SAVED_ALONE)
    return alone["processes"] if alone else source.catalog.world_size


def loss_scale(scale: float, good_steps: int) -> dict[str, Any]:
    """The fields that every backend writes and reads. `good_steps` counts towards the scale's next growth."""
    return {"scale": scale, "good_steps": good_steps}


def loss_scale_of_torch(state: Mapping[str, Any]) -> dict[str, Any]:
    """From the state dict of a `GradScaler`."""
    return loss_scale(state["scale"], state["_growth_tracker"])


def loss_scale_for_torch(section: Mapping[str, Any]) -> dict[str, Any]:
    """The entries to replace in the state dict of a `GradScaler`."""
    return {"scale": section["scale"], "_growth_tracker": section["good_steps"]}


def loss_scale_of_deepspeed(scaler: Mapping[str, Any]) -> dict[str, Any]:
    """From the attributes of a dynamic loss scaler. Its settings are kept for the universal format's pickle."""
    good_steps = (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"]
    own = {name: scaler[name] for name in SCALER_PROGRESS + SCALER_SETTINGS if name in scaler}
    return loss_scale(scaler["cur_scale"], good_steps) | own
