"""A reader of format versions 1 and 2, written from docs/format.md alone. It must never import the package."""

import json
import math

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

DTYPES = {"U8": "u1", "I64": "<i8", "F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}
PAGE = 16384


def read(folder, part=None):
    """The main model's or a part's tensors by (slot, name), with all checksums tested. bfloat16 comes as float32."""
    text = (folder / "unified_manifest.json").read_bytes()
    manifest = json.loads(text)
    assert (manifest["format"], manifest["version"]) in [("unified_ckpt", 1), ("unified_ckpt", 2)]
    assert xxh3_64_hexdigest(text.replace(manifest["digest"].encode(), b"0" * 16, 1)) == manifest["digest"]
    for name, listed in manifest["derived"].items():
        assert xxh3_64_hexdigest((folder / name).read_bytes()) == listed["digest"]
    data = folder / f"unified-{manifest['id']}"
    files = [entries(data / f"rank-{n:05d}.safetensors", listed) for n, listed in enumerate(manifest["files"])]
    model = manifest if part is None else manifest["parts"][part]
    prefix = "" if part is None else f"part-{list(manifest['parts']).index(part) + 1}/"
    table, tensors = model["tensors"], {}
    encodings = model["lossy"]["encoding"] if "lossy" in model else [None] * len(table["name"])
    for name, slot, dtype, number, encoding in zip(*map(table.get, ["name", "slot", "dtype", "layout"]), encodings):
        layout = model["layouts"][number]
        whole, n = np.zeros(layout["shape"], "<f4" if dtype == "BF16" else DTYPES[dtype]), len(layout["shape"])
        for box, rank in enumerate(layout["ranks"]):
            starts, sizes = layout["starts"][box * n :][:n], layout["sizes"][box * n :][:n]
            holder = "optimizer.exp_avg" if encoding in ("adam8", "adam4") else slot
            ranges = ",".join(f"{a}:{a + size}" for a, size in zip(starts, sizes))
            values = files[rank][f"{prefix}{holder}/{name}[{ranges}]"]
            if encoding not in (None, "bf16"):
                values = decode(values, encoding, slot)[: math.prod(sizes)].reshape(sizes)
            whole[tuple(slice(a, a + size) for a, size in zip(starts, sizes))] = values
        if dtype == "BF16":
            bits = whole.view("<u4")
            whole = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("<f4")
        tensors[slot, name] = whole
    return tensors


def entries(path, listed):
    content, found, digests = path.read_bytes(), {}, b""
    header, data = content[: listed["header_size"]], content[listed["header_size"] :]
    for name, entry in json.loads(header[8:]).items():
        if name not in ("__metadata__", "digests"):
            part = data[slice(*entry["data_offsets"])]
            block = 2 ** min(max(len(part).bit_length() - 7, 14), 22)
            digests += b"".join(xxh3_64_digest(part[at : at + block]) for at in range(0, len(part), block))
            values = np.frombuffer(part, DTYPES[entry["dtype"]]).reshape(entry["shape"])
            found[name] = from_bfloat16(values) if entry["dtype"] == "BF16" else values
    assert len(content) == listed["size"] and data[-listed["table_size"] :] == digests
    assert (xxh3_64_hexdigest(header), xxh3_64_hexdigest(digests)) == (listed["header_digest"], listed["table_digest"])
    return found


def from_bfloat16(words):
    return (words.astype("<u4") << 16).view("<f4")


def decode(row, encoding, slot):
    kind, bits = encoding[:-1], int(encoding[-1])
    signed, root = (2 + 8 * bits) * (kind != "root"), (4 + 8 * bits) * (kind != "signed")
    size = signed + root
    records = np.concatenate([row[at:][: PAGE // size * size] for at in range(0, len(row), PAGE)]).reshape(-1, size)

    def word(at):
        return records[:, at : at + 2].copy().view("<u2").astype(np.int64)

    def codes(at):
        data = records[:, at : at + 8 * bits].astype(np.int64)
        return data if bits == 8 else np.hstack([data % 16, data // 16])

    if signed:
        s = (codes(2) - 2 ** (bits - 1)).astype("<f4") * from_bfloat16(word(0))
    if root:
        c = codes(signed + 4)
        r = (
            np.where(c, word(signed) * 2**16 - (2**bits - 1 - c) * word(signed + 2) * 2**12, 0)
            .astype("<u4")
            .view("<f4")
        )
    return (s if kind == "signed" else s * r if kind == "adam" and slot == "optimizer.exp_avg" else r * r).ravel()
