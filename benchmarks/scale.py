"""The real planner, manifest and read-planning code, on the shapes of very large jobs. No tensor is allocated.

python -m benchmarks.scale
"""

import marshal
import math
import time
from types import SimpleNamespace

import torch

from unified_ckpt.exporters.model_folder import model_outputs
from unified_ckpt.format import reads
from unified_ckpt.format.layout import describe_holdings, plan_layouts
from unified_ckpt.format.manifest import Manifest, RankFile, new_save_id
from unified_ckpt.format.rank_file import Entry
from unified_ckpt.format.tensor_table import LayoutColumns, TensorColumns
from unified_ckpt.fragment import Catalog, Fragment, Key, TensorInfo
from unified_ckpt.geometry import flat_boxes
from unified_ckpt.saving import shared_files
from unified_ckpt.storage.remote import RemoteStore

SLOTS = ("weight", "optimizer.exp_avg", "optimizer.exp_avg_sq")


def llama_70b():
    layer = {"q": (8192, 8192), "k": (1024, 8192), "v": (1024, 8192), "o": (8192, 8192), "n1": (8192,), "n2": (8192,)}
    layer |= {"gate": (28672, 8192), "up": (28672, 8192), "down": (8192, 28672)}
    ends = {"model.embed_tokens.weight": (128256, 8192), "lm_head.weight": (128256, 8192), "model.norm.weight": (8192,)}
    return ends | {f"model.layers.{n}.self_attn.{name}_proj.weight": s for n in range(80) for name, s in layer.items()}


def experts_671b():
    """DeepSeek-V3's sizes, with a module for each expert."""

    def mlp(width):
        return {"gate_proj": (width, 7168), "up_proj": (width, 7168), "down_proj": (7168, width)}

    attention = {
        "q_a": (1536, 7168),
        "q_b": (24576, 1536),
        "kv_a": (576, 7168),
        "kv_b": (32768, 512),
        "o": (7168, 16384),
    }
    attention |= {"n1": (7168,), "n2": (7168,), "q_norm": (1536,), "kv_norm": (512,)}
    sparse = {f"mlp.experts.{e}.{name}": s for e in range(256) for name, s in mlp(2048).items()}
    sparse |= {f"mlp.shared.{name}": s for name, s in mlp(2048).items()} | {"mlp.gate": (256, 7168)}
    shapes = {"model.embed_tokens.weight": (129280, 7168), "lm_head.weight": (129280, 7168)}
    for n in range(61):
        shapes |= {
            f"model.layers.{n}.{k}.weight": s for k, s in (attention | (sparse if n > 2 else mlp(18432))).items()
        }
    return shapes


def holdings(shapes, stage, rank, world, expert_parallel):
    """A rank's boxes under ZeRO. Experts are sharded among the ranks that have the same ones."""
    dense = {name: shape for name, shape in shapes.items() if ".experts." not in name}
    experts = {
        name: shape
        for name, shape in shapes.items()
        if name not in dense and int(name.split(".")[5]) * expert_parallel // 256 == rank % expert_parallel
    }
    for group, place, size in ((dense, rank, world), (experts, rank // expert_parallel, world // expert_parallel)):
        window, offset = -(-sum(map(math.prod, group.values())) // size), 0
        for name, shape in group.items():
            numel = math.prod(shape)
            share, origin = (-(-numel // size), 0) if stage == 3 else (window, offset)
            boxes = flat_boxes(shape, max(place * share - origin, 0), min((place + 1) * share - origin, numel))
            yield from ((Key(name, slot), box) for slot in SLOTS for box in boxes)
            offset += numel


def saved(shapes, stage, world, expert_parallel):
    tensors = {Key(name, slot): TensorInfo(shape, torch.float32) for name, shape in shapes.items() for slot in SLOTS}
    distinct, names_of_rank, cuts = {}, [], []
    for rank in range(world):
        names, mine = describe_holdings(holdings(shapes, stage, rank, world, expert_parallel), tensors)
        names_of_rank.append(distinct.setdefault(tuple(names), len(distinct)))
        cuts.append(mine)
    sent = len(marshal.dumps((list(distinct), cuts)))
    start = time.perf_counter()
    layouts, numbers = plan_layouts(tensors, list(map(list, distinct)), names_of_rank, cuts)
    file = RankFile(size=1 << 40, header_size=8, header_digest="0" * 16, table_size=0, table_digest="0" * 16)
    data = Manifest(
        **{"id": new_save_id(), "step": 0, "pinned": False, "job": {}, "derived": {}, "aliases": {}, "omitted": []},
        varies=[],
        files=[file] * world,
        tensors=TensorColumns.of(tensors, numbers),
        layouts=[LayoutColumns(**layout.columns()) for layout in layouts],
    ).encode()
    print(f"  {len(tensors):,} tensors, {len(layouts):,} layouts; rank 0 receives {sent / 1e6:.1f} MB of holdings")
    print(f"  plan and manifest on rank 0: {time.perf_counter() - start:.2f} s; manifest {len(data) / 1e6:.2f} MB")
    return data


def resumed(data, shapes, stage, rank, world, expert_parallel):
    held = holdings(shapes, stage, rank, world, expert_parallel)
    fragments = [Fragment(key, box, torch.empty(box.size, device="meta")) for key, box in held]
    start = time.perf_counter()
    manifest = Manifest.decode(data, "manifest")
    layouts = manifest.contents("manifest", [file.size for file in manifest.files])[1]
    opened = time.perf_counter()
    targets, planned = {}, []
    for fragment in fragments:
        for writer, box in layouts[fragment.key].overlapping(fragment.box):
            targets.setdefault((writer, fragment.key, box), []).append(fragment)
    for (writer, key, box), wanting in targets.items():
        entry = Entry("", key.name, box.size, torch.float32, 0, 4 * box.volume, memoryview(b""))
        planned += reads.plan_entry(str(writer), entry, box, wanting)
    done = time.perf_counter()
    excess = sum(read.size for read in planned) / sum(fragment.data.nbytes for fragment in fragments)
    print(
        f"  rank {rank} of {world}: checks the manifest in {opened - start:.2f} s and plans in {done - opened:.2f} s; "
        f"opens {len({read.file for read in planned})} files and reads {excess:.3f}x what it needs"
    )


def largest_share_of_the_model_file(world):
    """Of a 70B model's files in a bucket, the fraction that the busiest rank writes."""
    tensors = {
        Key(name): TensorInfo(shape, torch.float32, "parameter", torch.bfloat16) for name, shape in llama_70b().items()
    }
    files = [out for out in model_outputs(None, Catalog(tensors), shard_bytes=50 * 10**9) if out.groups]
    assert shared_files.is_worth_sharing(files, world, machines=world // 8, live=True)
    bucket = RemoteStore("s3", SimpleNamespace(bucket="runs"), "run")
    shares = shared_files.assign(bucket, files, world).values()
    return max(sum(part.stop - part.start for part in share) for share in shares) / sum(out.most_bytes for out in files)


def main():
    for label, shapes, stage, expert_parallel in [
        ("70B, ZeRO-3", llama_70b(), 3, (1, 1)),
        ("70B, ZeRO-1", llama_70b(), 1, (1, 1)),
        ("671B, ZeRO-1, expert parallelism 64 to 32", experts_671b(), 1, (64, 32)),
    ]:
        print(f"{label}: {sum(map(math.prod, shapes.values())) / 1e9:.0f}B parameters, 1,024 ranks to 768")
        resumed(saved(shapes, stage, 1024, expert_parallel[0]), shapes, stage, 500, 768, expert_parallel[1])


if __name__ == "__main__":
    main()
