"""The sections of small state: their names, and the fields of those that several programs fill."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

OPTIMIZER = "optimizer"  # the fields of an `OptimizerInfo`
SCHEDULER = "scheduler"
LOSS_SCALE = "loss_scale"
ENGINE = "engine"  # a DeepSpeed engine's counters
CLIENT_STATE = "client_state"
TRAINER = "trainer"
ACCELERATE = "accelerate"
NOTES = "notes"  # what an importer said of the files that the checkpoint was converted from
REPLICAS = "replicas"  # the parameters whose copies differed among the ranks, and by how much
RNG = "rng/"  # a prefix: one section for each generator
EXTRA = "extra/"  # a prefix: one section for each module that has `get_extra_state`

# Fields of DeepSpeed's dynamic loss scaler: what changes in a run, and what comes from the config.
SCALER_PROGRESS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")
SCALER_SETTINGS = ("scale_factor", "scale_window", "min_scale", "delayed_shift", "consecutive_hysteresis")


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
