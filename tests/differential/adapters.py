"""Every PEFT method, on a base that is the same in each run."""

import tempfile
from functools import partial

import peft

from tests.differential.case import Subject
from tests.support import models
from tests.support.trainers import Samples

LAYERS = {"target_modules": ["q_proj", "down_proj"]}
TOKENS = {"num_virtual_tokens": 3}

# What each method needs to fit a tiny model. One that is not listed gets LAYERS and a rank of 4.
SETTINGS = {
    "ADALORA": LAYERS | {"init_r": 4, "target_r": 2, "total_step": 4},
    "ADAMSS": LAYERS | {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 1},
    "BEFT": {"target_modules": ["down_proj"]},
    "BOFT": LAYERS,
    "C3A": LAYERS | {"block_size": 4},
    "CARTRIDGE": TOKENS,
    "CPT": {"cpt_token_ids": [1, 2, 3], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": LAYERS | {"n_frequency": 20},
    "FROD": LAYERS | {"sparse_rate": 0.1, "progressbar": False},
    "IA3": LAYERS | {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MULTITASK_PROMPT_TUNING": TOKENS,
    "OFT": LAYERS | {"oft_block_size": 4},
    "OSF": LAYERS | {"effective_rank": 4},
    "PREFIX_TUNING": TOKENS,
    "PROMPT_TUNING": TOKENS,
    "P_TUNING": TOKENS | {"encoder_hidden_size": 8},
    "ROAD": LAYERS | {"group_size": 4},
    "SHADOW": {"r": 4, "shadow_dropout": 0.0},
    "SUPERTUNING": LAYERS | {"sparsity": 0.8},
    "TINYLORA": LAYERS | {"u": 8},
    "TRAINABLE_TOKENS": {"token_indices": [0, 3, 7]},
    "UNILORA": LAYERS | {"theta_d_length": 32},
    "VBLORA": LAYERS | {"num_vectors": 8, "vector_length": 4},
    "WAVEFT": LAYERS | {"n_frequency": 20},
}
NEED_TASK_IDS = ("MULTITASK_PROMPT_TUNING", "POLY")
RANDOM = ("PVERA",)


def base():
    return models.llama(hidden_size=16, intermediate_size=32, num_hidden_layers=2, use_cache=False)


def _adapted(method, **settings):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(base(), config)


def _mixture_of_loras():
    with tempfile.TemporaryDirectory() as folder:
        experts = {name: f"{folder}/{name}" for name in "01"}
        for path in experts.values():
            _adapted("LORA", r=2, init_lora_weights=False, **LAYERS).save_pretrained(path)
        model = _adapted("XLORA", hidden_size=16, adapters=experts, xlora_size=8, xlora_dropout_p=0.0)
    # The config would record the temporary paths.
    model.peft_config["default"].adapters = {name: name for name in experts}
    return model


def _two_loras():
    model = _adapted("LORA", r=4, **LAYERS)
    model.add_adapter("frozen", peft.LoraConfig(r=2, init_lora_weights=False, **LAYERS))
    model.set_adapter("default")
    return model


class _WithTask(Samples):
    def __getitem__(self, number):
        return super().__getitem__(number) | {"task_ids": 0}


def _method(method, config_class):
    model = partial(_adapted, method, **SETTINGS.get(method, LAYERS | {"r": 4}))
    data = _WithTask if method in NEED_TASK_IDS else Samples
    return Subject(
        f"PEFT {method}",
        model=_mixture_of_loras if method == "XLORA" else model,
        needs=("sklearn.cluster",) if method == "ADAMSS" else (),
        data=data,
        eval_data=data,
        random=method in RANDOM,
        wrong_in_stock={"zero3": ("0/*.safetensors", "1/*.safetensors")} if method == "XLORA" else {},
        refused_on=("fsdp2", "zero3") if issubclass(config_class, peft.PromptLearningConfig) else (),
    )


def _lora(name, **settings):
    return Subject(f"PEFT LORA, {name}", model=partial(_adapted, "LORA", r=4, **LAYERS, **settings))


METHODS = [
    *(_method(method.value, config_class) for method, config_class in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()),
    _lora("DoRA", use_dora=True),
    _lora("PiSSA", init_lora_weights="pissa"),
    _lora("with a trained head and biases", modules_to_save=["lm_head"], bias="all"),
    # Under ZeRO-3 stock gathers no frozen weights, and PEFT fills a frozen adapter's file with the trained one's.
    Subject("PEFT LORA, with a second adapter", model=_two_loras, wrong_in_stock={"zero3": ("frozen/*.safetensors",)}),
]
