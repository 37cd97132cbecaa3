"""Real jobs with tensor, pipeline and expert parallelism, and a save and resume across them."""

from dataclasses import dataclass, field, replace

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import configure_moe_param_groups
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import unified_ckpt
from tests.support import models, split_models
from tests.support.engines import Layout, Run, assert_continues
from tests.support.gpus import device
from tests.support.oracle import assert_same_state
from tests.support.ranks import logged, run_ranks
from tests.support.releases import require
from tests.support.split_oracle import Atlas

FP32, HALF = 1e-4, 5e-2


@dataclass
class Grid:
    """A layout. `stage` None is plain PyTorch, where `tp` means DTensors and `dp` FSDP2."""

    stage: int | None = 1
    dp: int = 1
    tp: int = 1
    # 0 is no PipelineModule, and no AutoEP.
    pp: int = 0
    ep: int = 0
    precision: str = "fp32"
    method: str = "uniform"
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    tp_config: dict = field(default_factory=dict)

    @property
    def world(self):
        return self.dp * self.tp * max(self.pp, 1)

    def __str__(self):
        sizes = [f"{kind.upper()}{getattr(self, kind)}" for kind in ("tp", "pp", "ep", "dp") if getattr(self, kind) > 1]
        return "-".join([*sizes, "torch" if self.stage is None else f"Z{self.stage}", self.precision, *self.zero])


@dataclass
class Hand:
    """The hand-split model, in place of a function that builds a Transformers one."""

    layers: int = 2
    experts: int = 0
    pad: bool = True
    # Stage 3 wants the same parameters on all ranks.
    out_bias: bool = True
    rules: dict = field(default_factory=lambda: split_models.RULES)
    __name__ = "hand"

    def __call__(self):
        return split_models.Stack(
            split_models.Mpu(), self.layers, pad=False, experts=self.experts, out_bias=self.out_bias
        )

    def split(self, whole, grid):
        mpu, sizes = split_models.Mpu(grid.tp), {"layers": self.layers, "experts": self.experts, "ep": grid.ep or 1}
        sizes |= {"out_bias": self.out_bias, "pad": self.pad}
        if self.experts and grid.tp > 1:  # MoE gathers tokens into a shape that only NCCL takes
            stock = deepspeed.comm.all_gather_into_tensor
            deepspeed.comm.all_gather_into_tensor = lambda out, x, **rest: stock(out.view(-1), x.view(-1), **rest)
        model = (
            split_models.pipeline(mpu, grid.pp, grid.method, **sizes) if grid.pp else split_models.Stack(mpu, **sizes)
        )
        together = grid.world // sizes["ep"] if grid.config.get("use_data_before_expert_parallelism") else 1
        split_models.take_shares(model, whole, mpu, dist.get_rank() // together % sizes["ep"])
        unified_ckpt.declare_splits(model, self.rules, group=mpu.group if grid.stage is None else None)
        return model, mpu if grid.tp > 1 and not grid.pp else None


class Job:
    def __init__(self, grid, make_model, seed=0, prepare=lambda model: None):
        deepspeed.init_distributed(dist.get_backend())
        self.grid, self.make_model, whole = grid, make_model, models.build(make_model, seed)
        self.atlas = Atlas(whole, seed)
        model, mpu = make_model.split(whole, grid) if isinstance(make_model, Hand) else (whole, None)
        prepare(model)
        if grid.stage is None:
            model.to(device())
            self.engine, self.model = None, model if isinstance(make_model, Hand) else self._with_dtensors(model)
            self.optimizer = torch.optim.AdamW(models.two_groups(model), lr=1e-2, foreach=False)
            self.scheduler = self._schedule(self.optimizer)
        else:
            self.engine, self.optimizer, _, self.scheduler = self._initialize(model, mpu)
            self.model = self.engine.module
        if grid.precision == "fp32":
            self.atlas.survey(self.model)
        else:  # 16 bits cannot tell the elements apart
            self.atlas.places = Job(replace(grid, precision="fp32", config={}), make_model, seed).atlas.places

    @staticmethod
    def _schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 4))

    def _initialize(self, model, mpu):
        grid, automatic = self.grid, not isinstance(self.make_model, Hand)
        config = Layout(grid.dp, grid.stage, grid.precision, grid.zero, grid.config).ds_config()
        if grid.pp:
            config["gradient_accumulation_steps"] = 2
            config["train_micro_batch_size_per_gpu"] //= 2
            config["pipeline"] = {"pipe_partitioned": False, "grad_partitioned": False}
        if automatic and grid.tp > 1:
            require("AutoTP on a CPU", deepspeed="0.18.9")
            if grid.tp_config or grid.stage == 3 or grid.tp != 2:
                require("AutoTP with a partition_config, uneven shares or stage 3", deepspeed="0.19.9")
            config["tensor_parallel"] = {"autotp_size": grid.tp, "tp": {"tp_grain_size": 1}, **grid.tp_config}
        if automatic and grid.ep:
            require("AutoEP", deepspeed="0.19.9", transformers="5")
            preset = {"preset_model": model.config.model_type, "use_grouped_mm": False}
            config["expert_parallel"] = {"enabled": True, "autoep_size": grid.ep, **preset}
        groups = [{**group, "name": str(n)} for n, group in enumerate(models.two_groups(model)) if group["params"]]

        def adamw(groups):
            return torch.optim.AdamW(configure_moe_param_groups(groups) if grid.ep else groups, lr=1e-2)

        optimizer = None if "optimizer" in config else adamw
        made = deepspeed.initialize(
            model=model,
            model_parameters=groups,
            optimizer=optimizer,
            lr_scheduler=self._schedule,
            config=config,
            mpu=mpu,
        )
        kinds = {type(module).__name__ for module in model.modules()}
        assert ("AutoEPMoELayer" in kinds) == bool(automatic and grid.ep)
        assert ("LinearAllreduce" in kinds) == (automatic and grid.tp > 1)
        assert type(made[0]).__name__ == ("PipelineEngine" if grid.pp else "DeepSpeedEngine")
        assert made[0].zero_optimization_stage() == grid.stage
        if type(model).__name__ == "Phi3ForCausalLM":  # its attention slices the fused output by these counts
            model.config.num_attention_heads //= grid.tp
            model.model.layers[0].self_attn.num_key_value_heads = model.config.num_key_value_heads // grid.tp
        return made

    def _with_dtensors(self, model):
        mesh = init_device_mesh(device().type, (self.grid.dp, self.grid.tp), mesh_dim_names=("dp", "tp"))
        if self.grid.tp > 1:
            plan = {f"self_attn.{kind}_proj": ColwiseParallel() for kind in "qkv"}
            plan |= {f"mlp.{kind}_proj": ColwiseParallel(use_local_output=False) for kind in ("gate", "up")}
            plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
            parallelize_module(model.model.layers[0], mesh["tp"], plan)
            assert isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor)
        return fully_shard(model, mesh=mesh["dp"]) if self.grid.dp > 1 else model

    def train(self, steps):
        grid, losses = self.grid, []
        for step in steps:
            inputs = models.batch(step, dist.get_rank() // grid.tp % grid.dp, grid.dp)
            if grid.pp:
                loss = self.engine.train_batch(iter([(ids, ids) for ids in inputs["input_ids"].chunk(2)]))
            elif self.engine:
                self.engine.backward(loss := self.engine(**inputs)["loss"])
                self.engine.step()
            else:
                (loss := self.model(**inputs)["loss"]).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
            dist.all_reduce(loss := loss.detach().float().clone())
            losses.append(loss.item() / grid.world)
        return losses

    def state(self):
        return self.atlas.state(self.model, self.optimizer)

    def save(self, folder, **options):
        if self.engine:
            return self.engine.save_unified(folder, **options)
        return unified_ckpt.save(folder, self.model, self.optimizer, scheduler=self.scheduler, **options)

    def load(self, folder, **options):
        if self.engine:
            return self.engine.load_unified(folder, **options)
        return unified_ckpt.load(folder, self.model, self.optimizer, scheduler=self.scheduler, **options)

    def carry_on(self):
        return Run(self.state(), self.train(range(3, 6)), self.state())


def save_run(grid, make_model, folder):
    """The unbroken run. What is saved and gathered must be its state under the unsplit model's names."""

    def work():
        job = Job(grid, make_model, seed=1)
        job.train(range(3))
        with logged() as warnings:
            path = job.save(folder, gather_optimizer=True).path
        assert not warnings
        return path, job.carry_on()

    path, run = run_ranks(grid.world, work, seconds=100)[0]
    gathered = torch.load(f"{path}/optimizer.pt", weights_only=True)
    found = {f"{slot}/{name}": value for name, state in gathered["state"].items() for slot, value in state.items()}
    assert_same_state(found, run.state, skip=["live/", "weight/"])
    assert sorted(name for group in gathered["param_groups"] for name in group["params"]) == sorted(gathered["state"])
    weights = unified_ckpt.open(path).weights
    assert_same_state(
        {f"weight/{name}": weights[name] for name in gathered["state"]} | found, run.state, skip=["live/"]
    )
    return run


def resume_run(grid, make_model, folder, used=True):
    def work():
        job = Job(grid, make_model, seed=2)
        job.train([100] * used)
        with logged() as warnings:
            job.load(folder)
        assert not warnings
        return job.carry_on()

    return run_ranks(grid.world, work, seconds=100)[0]


def assert_resumes(folder, make_model, saved, others, itself=True):
    """Bit for bit on the saved layout, and from bit-equal state on the others."""
    unbroken = save_run(saved, make_model, folder)
    if itself:
        assert_continues(resume_run(saved, make_model, folder), unbroken, tolerance=0)
    for number, grid in enumerate(others):
        print("resuming on", grid)
        resumed = resume_run(grid, make_model, folder, used=number % 2 == 1)
        assert_continues(resumed, unbroken, FP32 if saved.precision == grid.precision == "fp32" else HALF)
