"""Strided regions, against sets of addresses that a slow loop lists."""

import itertools
import math
import random

import pytest
import torch
from pt2kit.serve._geometry import Axis, Piece, boxes_of, copied, overlaps, without
from pt2kit.serve._ledger import region_of

SIZE = 240


def addresses(pieces):
    return sorted(
        tuple(
            start + sum(i * axis.steps[which] for i, axis in zip(index, piece.axes, strict=True))
            for which, start in enumerate(piece.start)
        )
        for piece in pieces
        for index in itertools.product(*(range(axis.size) for axis in piece.axes))
    )


def random_view(rng, memory):
    """A view as loaders make them: an offset, a reshape, then slices with steps and a permutation."""
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 3))]
    first = rng.randint(0, 12)
    view = memory[first : first + math.prod(shape)].view(shape)
    view = view[tuple(slice(rng.randrange(size), None, rng.choice([1, 1, 2])) for size in shape)]
    return view.permute(rng.sample(range(len(shape)), len(shape)))


def random_piece(rng, memory):
    view = random_view(rng, memory)
    return region_of(view, torch.empty(view.shape, dtype=view.dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_overwriting_and_copying_reach_exactly_the_bytes_of_a_view(dtype):
    rng, memory, met = random.Random(1), torch.empty(SIZE, dtype=dtype), 0
    for _ in range(3000):
        piece = random_piece(rng, memory)
        source = random_view(rng, memory.view(rng.choice([dtype, torch.uint8])))
        order = rng.sample(range(source.dim()), source.dim())
        target = torch.empty_permuted(source.shape, order, dtype=source.dtype)
        moves = dict(addresses([region_of(source, target)]))
        held = addresses([piece])
        assert addresses(without(piece, region_of(source))) == [pair for pair in held if pair[0] not in moves]
        expected = sorted((moves[at], in_weight) for at, in_weight in held if at in moves)
        assert addresses(copied(piece, region_of(source, target))) == expected
        assert overlaps(piece, region_of(source)) == bool(expected)
        met += bool(expected)
    assert met > 500


def test_the_boxes_of_a_piece_hold_the_weights_elements():
    rng = random.Random(2)
    for _ in range(1000):
        weight = torch.arange(SIZE, dtype=torch.int16).view(rng.choice([(SIZE,), (12, 20), (4, 1, 6, 10)]))
        part = random_view(rng, weight.flatten())
        memory = torch.empty_permuted(part.shape, rng.sample(range(part.dim()), part.dim()), dtype=part.dtype).copy_(
            part
        )
        count = 0
        for box in boxes_of(region_of(memory, part), weight.shape, 2):
            index = tuple(slice(first, first + size) for first, size in zip(box.origin, box.shape, strict=True))
            assert torch.equal(memory.as_strided(box.shape, box.strides, box.offset), weight[index])
            count += math.prod(box.shape)
        assert count == part.numel()


def test_a_ranks_columns_of_a_large_weight_stay_one_box():
    weight = torch.empty(8192, 28672, dtype=torch.bfloat16, device="meta")
    whole = Piece((0, 0), (Axis(weight.nbytes, (1, 1)),))
    columns = weight[:, 3584:7168]
    (piece,) = copied(whole, region_of(columns, torch.empty(3584, 8192, dtype=weight.dtype, device="meta").T))
    assert list(boxes_of(piece, weight.shape, 2)) == [((0, 3584), (8192, 3584), 0, (1, 8192))]
