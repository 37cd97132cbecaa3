"""Checkpoints from each released format must always open. Never regenerate them: add a folder for a new version."""

import json
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file

import unified_ckpt
from tests.support.engines import Layout, resume_run
from tests.support.oracle import assert_same_state
from tests.support.trainers import run_trainer

KEPT = Path(__file__).parent / "kept" / "v1"


@pytest.mark.parametrize("kind", ["engine", "trainer"])
def test_it_opens_whole(kind):
    checkpoint, expected = unified_ckpt.open(KEPT / kind), load_file(KEPT / f"{kind}.safetensors")
    checkpoint.verify()
    for key, value in expected.items():
        slot, name = key.split("/")
        if slot != "live":
            found = checkpoint.weights[name] if slot == "weight" else checkpoint.optimizer_state[name][slot]
            assert torch.equal(torch.as_tensor(found).to(value.dtype), value), key


def test_the_engines_resumes():
    resumed = resume_run(Layout(2, 3, "bf16"), KEPT / "engine")
    assert_same_state(resumed.state, load_file(KEPT / "engine.safetensors"))


def test_trainers_resumes(tmp_path):
    resumed = run_trainer(3, tmp_path, "zero2", resume=str(KEPT / "trainer" / "checkpoint-3"))
    assert_same_state(resumed.states["start"], load_file(KEPT / "trainer.safetensors"))
    expected = json.loads((KEPT / "trainer.json").read_text())
    assert [sorted(samples.elements()) for samples in resumed.samples.values()] == expected["samples"]
    assert list(resumed.rates.values()) == pytest.approx(expected["rates"])
    assert list(resumed.losses.values()) == pytest.approx(expected["losses"], abs=1e-4)


def test_a_reader_written_from_the_spec_rebuilds_and_verifies_the_tensors():
    folder = KEPT / "engine" / (KEPT / "engine" / "latest").read_text()
    text = (folder / "unified_manifest.json").read_bytes()
    manifest = json.loads(text)
    assert xxhash.xxh3_64_hexdigest(text.replace(manifest["digest"].encode(), b"0" * 16, 1)) == manifest["digest"]
    files = [folder / f"unified-{manifest['id']}" / f"rank-{n:05d}.safetensors" for n in range(len(manifest["files"]))]
    for path, listed in zip(files, manifest["files"]):
        content, digests = path.read_bytes(), b""
        header, data = content[: listed["header_size"]], content[listed["header_size"] :]
        for name, entry in json.loads(header[8:]).items():
            if name not in ("__metadata__", "digests"):
                part = data[slice(*entry["data_offsets"])]
                block = 2 ** min(max(len(part).bit_length() - 7, 14), 22)
                digests += b"".join(xxhash.xxh3_64_digest(part[at : at + block]) for at in range(0, len(part), block))
        assert data.endswith(digests) and len(digests) == listed["table_size"]
        assert [xxhash.xxh3_64_hexdigest(x) for x in (header, digests)] == [
            listed["header_digest"],
            listed["table_digest"],
        ]

    expected, table, rebuilt = load_file(KEPT / "engine.safetensors"), manifest["tensors"], {}
    for name, slot, number in zip(table["name"], table["slot"], table["layout"]):
        layout = manifest["layouts"][number]
        whole, n = torch.full(layout["shape"], torch.nan, dtype=torch.float64), len(layout["shape"])
        for box, rank in enumerate(layout["ranks"]):
            ranges = [(a, a + size) for a, size in zip(layout["starts"][box * n :][:n], layout["sizes"][box * n :])]
            with safe_open(files[rank], "pt") as file:
                entry = f"{slot}/{name}[{','.join(f'{a}:{b}' for a, b in ranges)}]"
                whole[tuple(slice(*ends) for ends in ranges)] = file.get_tensor(entry)
        rebuilt[f"{slot.removeprefix('optimizer.')}/{name}"] = whole
    assert_same_state(rebuilt, expected, skip=["state/", "live/", "step/"])
