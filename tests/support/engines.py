"""Real DeepSpeed engines in every layout."""

from dataclasses import dataclass, field

import deepspeed
import pytest
import torch
import torch.distributed as dist

from tests.support import models
from tests.support.oracle import assert_same_state, engine_state
from tests.support.ranks import run_ranks
from tests.support.releases import before

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def adamw(groups):
    return torch.optim.AdamW(groups, lr=1e-2)


@dataclass
class Layout:
    world: int
    stage: int
    precision: str = "fp32"
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    # Makes a torch optimizer of the groups. The config's "optimizer" section, if there is one, wins.
    optimizer: object = adamw
    wrapper: str | None = None
    zero_init: bool = False

    def __str__(self):
        extras = [*self.zero, *self.config, *["init"] * self.zero_init]
        return "-".join([f"{self.world}xZ{self.stage}", self.precision, *extras])

    def lacking(self):
        """Why the installed DeepSpeed cannot run this layout, if it cannot."""
        muon = self.config.get("optimizer", {}).get("type") == "Muon"
        features = [
            ("parameter_alignment", "0.19.9", "parameter_alignment" in self.zero),
            ("Muon", "0.19.9", muon),
            ("FP16_Optimizer in bf16", "0.18.9", self.wrapper == "FP16_Optimizer" and self.precision == "bf16"),
        ]
        return next((f"{name} needs deepspeed {v}" for name, v, used in features if used and before(deepspeed=v)), None)

    def expected_wrapper(self):
        if (self.stage, self.precision, self.wrapper) == (0, "bf16", None) and before(deepspeed="0.18.9"):
            return "BF16_Optimizer"
        if self.wrapper or self.stage:
            return self.wrapper or "DeepSpeedZeroOptimizer" + "_Stage3" * (self.stage == 3)
        return None if self.precision == "fp32" else "FP16_UnfusedOptimizer"

    def ds_config(self):
        accumulation = self.config.get("gradient_accumulation_steps", 1)
        small = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
        if self.stage == 3:
            small |= {"stage3_param_persistence_threshold": 12, "stage3_prefetch_bucket_size": 500}
        return {
            "train_micro_batch_size_per_gpu": models.GLOBAL_BATCH // self.world // accumulation,
            "zero_optimization": {"stage": self.stage, **small, **self.zero},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "gradient_clipping": 0.0,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 6, "loss_scale_window": 2},
            **self.config,
        }


def make_engine(layout, make_model=models.Odd, seed=0, groups=models.two_groups, **extra):
    if reason := layout.lacking():
        pytest.skip(reason)
    config = layout.ds_config()
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=layout.zero_init):
        model = models.build(make_model, seed)
    parameters = [group for group in groups(model) if group["params"]]
    if "optimizer" in config:
        extra["model_parameters"] = parameters
    elif layout.optimizer:
        extra["optimizer"] = layout.optimizer(parameters)
    engine = deepspeed.initialize(model=model, config=config, **extra)[0]
    assert type(engine.optimizer).__name__ == (layout.expected_wrapper() or type(engine.basic_optimizer).__name__)
    return engine


def micro_step(engine, inputs):
    loss = engine(**inputs)["loss"]
    engine.backward(loss)
    engine.step()
    return loss.detach().float()


def train(engine, steps):
    """Each step's loss over the global batch."""
    losses, parts = [], engine.gradient_accumulation_steps()
    rank, world = dist.get_rank(), dist.get_world_size()
    for step in steps:
        loss = sum(micro_step(engine, models.batch(step, rank * parts + n, world * parts)) for n in range(parts))
        dist.all_reduce(loss)
        losses.append(loss.item() / world / parts)
    return losses


@dataclass
class Run:
    """A job's state at the checkpoint, its next losses, and its state after those."""

    state: dict
    losses: list
    final: dict


def save_run(layout, folder, make_model=models.Odd, steps=3, save=(), **engine_options):
    def work():
        engine = make_engine(layout, make_model, seed=1, **engine_options)
        train(engine, range(steps))
        engine.save_unified(folder, **dict(save))
        return Run(engine_state(engine), train(engine, range(3, 6)), engine_state(engine))

    return run_ranks(layout.world, work)[0]


def resume_run(layout, folder, make_model=models.Odd, used=True, load=(), **engine_options):
    def work():
        engine = make_engine(layout, make_model, seed=2, **engine_options)
        if used:
            train(engine, [100])
            # A forward pass leaves gathered and secondary copies of the old weights behind.
            with torch.no_grad():
                engine(**models.batch(101, dist.get_rank(), layout.world))
        engine.load_unified(folder, **dict(load))
        return Run(engine_state(engine), train(engine, range(3, 6)), engine_state(engine))

    runs = run_ranks(layout.world, work)
    for run in runs[1:]:
        assert_same_state(run.state, runs[0].state, skip=["RMS/"])  # Adafactor's, which is per shard
    return runs[0]


def assert_continues(resumed, unbroken, tolerance):
    """The loaded state is bit-equal, and the run goes on as the unbroken one: exactly, if `tolerance` is 0."""
    assert_same_state(resumed.state, unbroken.state, skip=["live/"])
    for key, live in resumed.state.items():
        if key.startswith("live/"):
            assert torch.equal(live, unbroken.state[key.replace("live/", "weight/", 1)].to(live.dtype)), key
    assert max(abs(a - b) for a, b in zip(resumed.losses, unbroken.losses, strict=True)) <= tolerance
    steps = [{k: int(v) for k, v in run.final.items() if k.startswith("step/")} for run in (resumed, unbroken)]
    assert steps[0] == steps[1]
    if not tolerance:
        assert_same_state(resumed.final, unbroken.final)
