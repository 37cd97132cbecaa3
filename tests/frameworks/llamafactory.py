"""LLaMA-Factory's command line and the files that it reads."""

import json

import yaml

from tests.frameworks import inputs
from tests.frameworks.environments import programs_of
from tests.frameworks.jobs import TRAINING_ARGUMENTS, Workplace

MODEL = {"model_name_or_path": "model", "template": "default"}
DATASETS = {
    "instructions": {"file_name": "rows.jsonl", "columns": {"prompt": "prompt", "query": None, "response": "chosen"}},
    "preferences": {
        "file_name": "rows.jsonl",
        "ranking": True,
        "columns": {"prompt": "prompt", "query": None, "chosen": "chosen", "rejected": "rejected"},
    },
}


def workplace_in(folder):
    inputs.write_rows(folder / "data/rows.jsonl", ["prompt", "chosen", "rejected"])
    (folder / "data/dataset_info.json").write_text(json.dumps(DATASETS))
    return Workplace(folder, programs_of("llamafactory"))


def train_command(output, **settings):
    """The same for any number of ranks, and for a start and a resume."""
    job = MODEL | TRAINING_ARGUMENTS | {"do_train": True, "output_dir": str(output)} | settings
    output.with_suffix(".yaml").write_text(yaml.safe_dump(job))
    return ["llamafactory-cli", "train", output.with_suffix(".yaml")]


def on_ranks(ranks):
    return {"FORCE_TORCHRUN": 1, "NPROC_PER_NODE": ranks}


def export(workplace, folder, **settings):
    job = MODEL | {"export_dir": str(folder), "infer_dtype": "float32"} | settings
    folder.with_suffix(".yaml").write_text(yaml.safe_dump(job))
    workplace.run("llamafactory-cli", "export", folder.with_suffix(".yaml"))
    return folder
