"""The importer that the manual shows."""

import re
import types
from pathlib import Path

import torch

from tests.support.imported import assert_holds
from tests.support.stock import command
from tests.support.writers import SLOTS, random_model
from unified_ckpt.importers import FORMATS


def test_the_example_reads_its_programs_files(tmp_path, monkeypatch):
    page, example = Path(__file__).parents[1] / "docs" / "writing-an-importer.md", types.ModuleType("example")
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], vars(example))
    monkeypatch.setitem(FORMATS, "example", example)
    shapes = {"norm.weight": (4,), "qkv.weight": (12, 4), "out.weight": (4, 4), "out.bias": (4,)}
    model = random_model({f"layers.0.{name}": shape for name, shape in shapes.items()})

    def share(slot, name, rank):
        whole = model[slot][name]
        if "qkv" in name:
            return whole.view(3, 2, 2, 4)[:, rank].flatten(0, 1)
        return whole.chunk(2, 1)[rank] if whole.ndim == 2 else whole

    (folder := tmp_path / "run").mkdir()
    for rank in range(2):
        names = list(model["master"])[: 4 - rank]
        state = {name: {slot: share(slot, name, rank) for slot in SLOTS[1:]} | {"step": 9} for name in names}
        weights, groups = {name: share("master", name, rank) for name in names}, [{"lr": 0.1, "params": names}]
        torch.save({"step": 9, "weights": weights, "state": state, "groups": groups}, folder / f"shard{rank}of2.pt")
    command("convert", folder, tmp_path / "converted")
    command("export", folder, "--optimizer", tmp_path / "optimizer.pt")
    assert assert_holds(tmp_path / "converted", model, 9).step == 9
