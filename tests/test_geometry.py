"""Seeded property tests of boxes, layouts and read plans, against masks and plain indexing."""

import math
import random

import numpy as np
import pytest
import torch
from safetensors import safe_open

import unified_ckpt
from unified_ckpt.format.layout import describe_holdings, plan_layouts
from unified_ckpt.fragment import Fragment, Key, TensorInfo
from unified_ckpt.geometry import Box, covers_once, flat_boxes, slabs
from unified_ckpt.manager.search import open_source


def index(box):
    return tuple(slice(a, a + n) for a, n in zip(box.start, box.size))


def some_shape(chance, most=6):
    return tuple(chance.randint(1, most) for _ in range(chance.randint(0, 4)))


def some_box(chance, shape):
    starts = [chance.randrange(n) for n in shape]
    return Box(tuple(starts), tuple(chance.randint(1, n - a) for a, n in zip(starts, shape)))


def counts(shape, boxes):
    mask = np.zeros(shape, int)
    for box in boxes:
        mask[index(box)] += 1
    return mask


def flat_cut(chance, shape, ranks):
    ends = [0, *sorted(chance.randint(0, math.prod(shape)) for _ in range(ranks - 1)), math.prod(shape)]
    return [flat_boxes(shape, ends[n], ends[n + 1]) for n in range(ranks)]


def test_a_flat_range_is_a_few_boxes_in_order():
    chance = random.Random(1)
    for _ in range(1000):
        shape = some_shape(chance)
        numbers = np.arange(math.prod(shape)).reshape(shape)
        start, stop = sorted(chance.randint(0, numbers.size) for _ in range(2))
        boxes = flat_boxes(shape, start, stop)
        assert len(boxes) <= max(2 * len(shape) - 1, 1)
        assert [n for box in boxes for n in numbers[index(box)].ravel()] == list(range(start, stop))
        most = chance.randint(1, 40)
        assert all(box.volume <= most for box in slabs(shape, most))
        assert [n for box in slabs(shape, most) for n in numbers[index(box)].ravel()] == list(range(numbers.size))


def test_overlap_difference_and_span_agree_with_masks():
    chance = random.Random(2)
    for _ in range(1000):
        shape = some_shape(chance)
        a, b = some_box(chance, shape), some_box(chance, shape)
        in_a, in_b = counts(shape, [a]), counts(shape, [b])
        assert np.array_equal(counts(shape, filter(None, [a.overlap(b)])), in_a * in_b)
        assert np.array_equal(counts(shape, a.without(b)), in_a * (1 - in_b))
        assert a.span(Box.whole(shape)) == (np.flatnonzero(in_a)[0], np.flatnonzero(in_a)[-1] + 1)


def test_coverage_is_exact():
    chance = random.Random(3)
    for _ in range(1000):
        shape = some_shape(chance, most=4)
        boxes = [box for held in flat_cut(chance, shape, 3) for box in held]
        assert covers_once(shape, boxes)
        boxes[chance.randrange(len(boxes))] = some_box(chance, shape)
        assert covers_once(shape, boxes) == bool((counts(shape, boxes) == 1).all())


def plan(tensors, held_by_rank):
    described = [describe_holdings(held, tensors) for held in held_by_rank]
    names = list({tuple(names): names for names, _ in described}.values())
    return plan_layouts(tensors, names, [names.index(n) for n, _ in described], [cuts for _, cuts in described])


def test_every_element_gets_one_writer_who_holds_it():
    chance = random.Random(4)
    for _ in range(200):
        shards, copies = chance.randint(1, 4), chance.randint(1, 3)
        tensors = {Key(str(n)): TensorInfo(some_shape(chance), torch.float32) for n in range(5)}
        held = [[] for _ in range(shards * copies)]
        for key, info in tensors.items():
            cut = flat_cut(chance, info.shape, shards)
            for copy in range(copies):
                cut = flat_cut(chance, info.shape, shards) if chance.random() < 0.3 else cut
                for shard, boxes in enumerate(cut):
                    held[copy * shards + shard] += [(key, box) for box in boxes]
        layouts, numbers = plan(tensors, held)
        for (key, info), number in zip(tensors.items(), numbers):
            assert (counts(info.shape, layouts[number].boxes) == 1).all()
            for rank, box in zip(layouts[number].ranks, layouts[number].boxes):
                assert any(
                    (counts(info.shape, [h]) >= counts(info.shape, [box])).all() for k, h in held[rank] if k == key
                )


def test_tensors_that_are_cut_alike_share_a_layout_and_a_hole_is_refused():
    tensors = {Key(str(n)): TensorInfo((7, 5), torch.float32) for n in range(50)}
    held = [
        [(key, box) for key in tensors for box in flat_boxes((7, 5), 12 * n, min(12 * n + 12, 35))] for n in range(3)
    ]
    assert len(plan(tensors, held)[0]) == 1
    with pytest.raises(unified_ckpt.UnsupportedError, match="24 elements of weight/0"):
        plan(tensors, held[:2])


def test_any_boxes_read_back_from_files_of_many_blocks_and_only_their_ranges_are_read(tmp_path, monkeypatch):
    chance, model = random.Random(5), torch.nn.Module()
    for name, shape in {"wide": (301, 9001), "deep": (37, 41, 503), "long": (3_000_001,)}.items():
        model.register_buffer(name, torch.randn(shape))
    unified_ckpt.save(tmp_path, model)
    with safe_open(next(tmp_path.glob("*/*.safetensors")), "pt") as file:
        assert torch.equal(file.get_tensor("weight/deep[0:37,0:41,0:503]"), model.deep)

    source, sizes = open_source(tmp_path), []
    read = type(source.store).read_once
    monkeypatch.setattr(type(source.store), "read_once", lambda *args: (sizes.append(len(args[3])), read(*args)))
    for turn in range(20):
        wanted = [(name, some_box(chance, t.shape)) for name, t in model.named_buffers() for _ in range(2)]
        dtype = torch.float32 if turn % 4 else torch.bfloat16
        fragments = [Fragment(Key(name), box, torch.full(box.size, torch.nan, dtype=dtype)) for name, box in wanted]
        source.fill(fragments)
        for fragment in fragments:
            assert torch.equal(fragment.data, model.get_buffer(fragment.key.name)[index(fragment.box)].to(dtype))
    sizes.clear()
    third = torch.empty(1_000_000)
    source.fill([Fragment(Key("long"), Box((1_000_003,), (1_000_000,)), third)])
    assert torch.equal(third, model.long[1_000_003:2_000_003]) and 1 <= sum(sizes) / third.nbytes < 1.1
