"""What a framework needs to run DeepSpeed on CPUs, and a look at its state. The same with the switch on and off."""

import atexit
import gc
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import wrapt

# These jobs spend most of their time on imports, and much of that on collections that find nothing.
gc.set_threshold(200_000)
# Python runs only one file of this name. That one keeps the launchers' stores on loopback.
runpy.run_path(str(Path(__file__).parents[2] / "support/site/sitecustomize.py"))


@wrapt.when_imported("deepspeed")
def join_over_gloo(deepspeed):
    # DeepSpeed would compile this, and the ranks of two jobs would meet in its shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if "RANK" in os.environ and os.environ["DS_ACCELERATOR"] == "cpu":
        # On CPUs, Accelerate starts torch's process group but not DeepSpeed's, which ZeRO-3 needs to build a model.
        deepspeed.init_distributed("gloo")
        atexit.register(time.sleep, 0.2)  # gloo's threads can abort the interpreter's shutdown


def record_state(steps_taken, read):
    """Once, when the job has `RECORDED_STEP` steps behind it and has not yet taken the next.

    With `KILLED_THEN`, the job ends there.
    """
    if os.environ.get("RECORDED_STEP") != str(steps_taken):
        return
    import torch

    from tests.support import oracle

    del os.environ["RECORDED_STEP"]
    state = read(oracle)
    if torch.distributed.get_rank() == 0:
        torch.save(state, os.environ["RECORDED_STATE"])
    if "KILLED_THEN" in os.environ:
        torch.distributed.barrier()
        signal.raise_signal(signal.SIGKILL)


@wrapt.when_imported("deepspeed")
def watch_engines(deepspeed):
    def step(original, engine, args, kwargs):
        record_state(engine.global_steps, lambda oracle: oracle.engine_state(engine))
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(deepspeed.DeepSpeedEngine, "step", step)


@wrapt.when_imported("transformers.trainer")
def watch_trainers_without_an_engine(module):
    def step(original, trainer, args, kwargs):
        if not trainer.is_deepspeed_enabled:
            record_state(trainer.state.global_step, lambda oracle: oracle.torch_state(trainer.model, trainer.optimizer))
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(module.Trainer, "training_step", step)


@wrapt.when_imported("openrlhf")
def keep_to_what_the_standin_has(_):
    """It has no kernels for FusedAdam. Nor can it split a group, as torch does with one that is bound to a device."""

    def join(original, instance, args, kwargs):
        original(*args, **kwargs)
        sys.modules["torch"].distributed.group.WORLD.bound_device_id = None

    def initialize(original, instance, args, kwargs):
        kwargs["config"]["optimizer"]["params"]["torch_adam"] = True
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper("deepspeed", "init_distributed", join)
    wrapt.wrap_function_wrapper("deepspeed", "initialize", initialize)


@wrapt.when_imported("lightning.pytorch.strategies.deepspeed")
def let_lightning_take_cpus(module):
    """Its strategy insists on CUDA devices, and gives DeepSpeed a device's index, which a CPU lacks."""
    from lightning.pytorch.accelerators import CPUAccelerator

    def initialize(original, instance, args, kwargs):
        return original(*args, **kwargs | {"args": None})

    module.CUDAAccelerator = CPUAccelerator
    module._validate_device_index_selection = lambda devices: None
    wrapt.wrap_function_wrapper("deepspeed", "initialize", initialize)


@wrapt.when_imported("axolotl")
def let_axolotl_take_cpus(_):
    """It has no `use_cpu`, without which Accelerate takes each rank for a job of its own."""

    def on_cpus(original, state, args, kwargs):
        return original(**kwargs | {"cpu": True})

    @wrapt.when_imported("accelerate.state")
    def hook(module):
        wrapt.wrap_function_wrapper(module.PartialState, "__init__", on_cpus)
