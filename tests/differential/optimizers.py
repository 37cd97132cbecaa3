"""Every `optim` value of Trainer, and the optimizers of the libraries that people train with."""

import importlib
import importlib.util
import pkgutil
import sys
from functools import partial

from transformers.training_args import OptimizerNames

from tests.differential.case import BACKENDS, Subject
from tests.support import models

# Low-bit optimizers keep tensors of under 4,096 elements in full precision.
wide_llama = partial(models.llama, hidden_size=64, intermediate_size=96)

# By a word in the `optim` value, the module that it needs. The first that fits counts.
MODULES = {
    "galore": "galore_torch",
    "apollo": "apollo_torch",
    "torch_4bit": "torchao.optim",
    "torch_8bit": "torchao.optim",
    "bit": "bitsandbytes",
    "bnb": "bitsandbytes",
    "ademamix": "bitsandbytes",
    "lomo": "lomo_optim",
    "grokadamw": "grokadamw",
    "schedule_free": "schedulefree",
    "stable_adamw": "optimi",
    "xla": "torch_xla",
    "npu": "torch_npu",
    "anyprecision": "torchdistx",
}
# Under FSDP2, stock's own save changes the state of some optimizers, so no run of stock is an oracle for them.
_NOT_FSDP2 = tuple(backend for backend in BACKENDS if backend != "fsdp2")


def _optim_value(value):
    settings = {"optim": value}
    low_bit = "4bit" in value or "8bit" in value
    if value.startswith(("galore", "apollo")):
        # The projection is renewed at the fourth step, so one step after the resume uses the saved one.
        settings |= {"optim_target_modules": ["self_attn", "mlp"], "optim_args": "rank=4,update_proj_gap=3"}
    if value.startswith("schedule_free"):
        settings["lr_scheduler_type"] = "constant"
    return Subject(
        f"optim={value}",
        settings,
        model=wide_llama if low_bit else models.llama,
        state_follows_shard=low_bit,
        needs=tuple(module for word, module in MODULES.items() if word in value)[:1],
        backends=_backends_of(value),
    )


def _backends_of(value):
    # Trainer refuses these in a distributed run.
    if value.endswith("layerwise"):
        return ("plain",)
    return _NOT_FSDP2 if value == "grokadamw" else BACKENDS


def _import_timm_optimizers():
    """timm's `__init__` imports torchvision, which its optimizers do not use and a CPU build of torch may lack."""
    for package in ("timm", "timm.optim"):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {package!r}")
            sys.modules[package] = importlib.util.module_from_spec(spec)


def _library(place, rate=3e-3, *, wraps=None, name=None, subject=(), **keywords):
    """The optimizer class at "module:name". With `wraps`, it takes an optimizer of that class and not parameters."""
    module, class_name = place.split(":")

    def make(groups, lr):
        cls = pkgutil.resolve_name(place)
        if wraps:
            return cls(pkgutil.resolve_name(wraps)(groups, lr=lr), **keywords)
        return cls(groups, lr=lr, **keywords)

    library = module.partition(".")[0]
    needs = (_import_timm_optimizers, module) if library == "timm" else (module,)
    settings = {"learning_rate": rate}
    return Subject(f"{library} {name or class_name}", settings, optimizer=make, needs=needs, **dict(subject))


TRAINER_VALUES = [_optim_value(name.value) for name in OptimizerNames]

LIBRARIES = [
    _library("prodigyopt:Prodigy", 1.0, d0=1e-3),
    _library("prodigyopt:Prodigy", 1.0, name="Prodigy, sliced", d0=1e-3, slice_p=3),
    _library("dadaptation:DAdaptAdam", 1.0, d0=1e-3),
    _library("dadaptation:DAdaptSGD", 1.0, d0=1e-3, momentum=0.9),
    _library("dadaptation:DAdaptLion", 1.0, d0=1e-3),
    _library("schedulefree:AdamWScheduleFreeReference"),
    _library("schedulefree:ScheduleFreeWrapper", wraps="torch.optim:RMSprop"),
    _library("torchao.optim:AdamWFp8", subject={"model": wide_llama, "state_follows_shard": True}),
    _library("timm.optim.adafactor_bv:AdafactorBigVision", subject={"state_follows_shard": True}),
    _library("timm.optim.adan:Adan"),
    _library("timm.optim.kron:Kron", deterministic=True),
    _library("timm.optim.lamb:Lamb"),
    _library("timm.optim.lookahead:Lookahead", wraps="torch.optim:AdamW", k=2, subject={"backends": _NOT_FSDP2}),
    _library("timm.optim.madgrad:MADGRAD"),
    _library("timm.optim.muon:Muon"),
    _library("timm.optim.nvnovograd:NvNovoGrad"),
    _library("pytorch_optimizer:AdaShift", keep_num=2),
    _library("pytorch_optimizer:CAME"),
    _library("pytorch_optimizer:Lookahead", wraps="torch.optim:AdamW", k=3),
    _library("pytorch_optimizer:Ranger", k=3),
    _library("pytorch_optimizer:Ranger21", num_iterations=10),
    _library("pytorch_optimizer:SM3"),
    _library("pytorch_optimizer:SOAP", max_precondition_dim=64),
]
