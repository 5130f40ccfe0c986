"""Strided regions of memory, and where they lie in one another. All addresses are in bytes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Vector = tuple[int, ...]
MOST_PIECES = 4096


class Irregular(Exception):
    """A region overlaps itself, or describing it would take too many pieces."""


class Axis(NamedTuple):
    size: int
    steps: Vector


class Piece(NamedTuple):
    """A box of bytes, each of which has one or more addresses: `start` plus its index times `steps`, for every axis.

    The first address is in memory. A second one says where the byte lies in a weight, or where a copy puts it.
    """

    start: Vector
    axes: tuple[Axis, ...]

    def last(self, which: int = 0) -> int:
        return self.start[which] + sum((size - 1) * steps[which] for size, steps in self.axes)

    def mapped(self, of_start: Callable[[Vector], Vector], of_steps: Callable[[Vector], Vector]) -> "Piece":
        return Piece(of_start(self.start), tuple(Axis(size, of_steps(steps)) for size, steps in self.axes))

    def simplified(self) -> "Piece":
        """The same bytes with as few axes as possible, the one with the longest steps first."""
        axes: list[Axis] = []
        for size, steps in sorted((axis for axis in self.axes if axis.size > 1), key=lambda axis: axis.steps):
            if axes and steps == tuple(step * axes[-1].size for step in axes[-1].steps):
                axes[-1] = Axis(axes[-1].size * size, axes[-1].steps)
            else:
                axes.append(Axis(size, steps))
        return Piece(self.start, tuple(reversed(axes)))

    def part(self, axis: int, first: int, count: int) -> "Piece":
        steps = self.axes[axis].steps
        kept = (Axis(count, steps),) if count > 1 else ()
        start = tuple(address + first * step for address, step in zip(self.start, steps, strict=True))
        return Piece(start, self.axes[:axis] + kept + self.axes[axis + 1 :])

    def cut(self, axis: int, count: int) -> list["Piece"]:
        return [self.part(axis, 0, count), self.part(axis, count, self.axes[axis].size - count)]


class Box(NamedTuple):
    """A box of a weight, and the strided memory that holds it. These numbers count elements."""

    origin: Vector
    shape: Vector
    offset: int
    strides: Vector


def _without_carry(piece: Piece, stride: int) -> list[Piece] | None:
    """Smaller or folded pieces, if the last address crosses a multiple of `stride` in the middle of an axis."""
    reach = piece.start[-1] % stride
    for rest, axis in sorted((steps[-1] % stride, axis) for axis, (_, steps) in enumerate(piece.axes)):
        size, steps = piece.axes[axis]
        if reach + (size - 1) * rest < stride:
            reach += (size - 1) * rest
            continue
        fitting = -((reach - stride) // rest)
        if fitting * rest != stride or size % fitting:
            return piece.cut(axis, size - size % fitting if fitting * rest == stride else fitting)
        folded = (Axis(size // fitting, tuple(step * fitting for step in steps)), Axis(fitting, steps))
        return [Piece(piece.start, piece.axes[:axis] + folded + piece.axes[axis + 1 :])]
    return None


def _without_crossing(piece: Piece, count: int) -> list[Piece] | None:
    """Smaller pieces, if the last address but one lies partly inside `range(count)`."""
    low, high = piece.start[-2], piece.last(-2)
    bound = 0 if low < 0 else count
    if not low < bound <= high:
        return None
    step, axis = max((steps[-2], axis) for axis, (_, steps) in enumerate(piece.axes))
    end_of_first = high - (piece.axes[axis].size - 1) * step
    return piece.cut(axis, max(1, -((end_of_first - bound) // step)))


def _refined(pieces: list[Piece], split: Callable[[Piece, int], list[Piece] | None], number: int) -> list[Piece]:
    done: list[Piece] = []
    while pieces:
        piece = pieces.pop()
        if parts := split(piece, number):
            pieces += parts
        else:
            done.append(piece)
        if len(done) + len(pieces) > MOST_PIECES:
            raise Irregular
    return done


def _shifted(piece: Piece, which: int, distance: int) -> Piece:
    start = list(piece.start)
    start[which] += distance
    return Piece(tuple(start), piece.axes)


def _locate(piece: Piece, which: int, frame: Piece) -> tuple[list[Piece], list[Piece]]:
    """Parts a piece by whether its address `which` is one of the frame's first addresses.

    The frame's axes must be in falling order of their steps. The parts that lie inside get their index along each of
    those axes as further addresses.
    """
    width = len(piece.start)
    levels = [(size, steps[0]) for size, steps in frame.axes] + [(1, 1)]
    inside = [piece.mapped(lambda start: (*start, start[which]), lambda steps: (*steps, steps[which]))]
    outside: list[Piece] = []
    offset = frame.start[0]
    for level, (size, stride) in enumerate(levels):
        inner_extent = 1 + sum((count - 1) * step for count, step in levels[level + 1 :])
        if stride < inner_extent:
            raise Irregular
        first, offset = divmod(offset, stride)
        # Counting from the start of the memory keeps a slice of columns in one piece, unless its rows wrap around.
        if offset + inner_extent > stride:
            inside, offset = [_shifted(part, -1, -offset) for part in inside], 0

        def divided(addresses: Vector, stride: int = stride) -> Vector:
            return (*addresses[:-1], *divmod(addresses[-1], stride))

        parts = [
            _shifted(part.mapped(divided, divided), -2, -first) for part in _refined(inside, _without_carry, stride)
        ]
        inside = []
        for part in _refined(parts, _without_crossing, size):
            (inside if 0 <= part.start[-2] < size else outside).append(part)
    return [_first_addresses(part, -2) for part in inside], [_first_addresses(part, width) for part in outside]


def _first_addresses(piece: Piece, count: int) -> Piece:
    return piece.mapped(lambda start: start[:count], lambda steps: steps[:count])


def overlaps(piece: Piece, region: Piece) -> bool:
    return bool(_locate(piece, 0, region)[0])


def without(piece: Piece, region: Piece) -> list[Piece]:
    """The parts of a piece that lie outside a simplified region."""
    inside, outside = _locate(piece, 0, region)
    return [part.simplified() for part in outside] if inside else [piece]


def copied(piece: Piece, copy: Piece) -> list[Piece]:
    """The parts of a piece that a simplified copy reads, at the addresses to which it writes them."""
    width = len(piece.start)

    def moved(addresses: Vector, base: int = 0) -> Vector:
        indices = zip(addresses[width:], copy.axes, strict=True)
        return (base + sum(index * axis.steps[1] for index, axis in indices), *addresses[1:width])

    inside, _ = _locate(piece, 0, copy)
    return [part.mapped(lambda start: moved(start, copy.start[1]), moved).simplified() for part in inside]


def boxes_of(piece: Piece, shape: Sequence[int], item_bytes: int) -> Iterator[Box]:
    """The boxes of a row-major weight that a piece holds."""
    sizes = [*shape, item_bytes]
    strides = list(itertools.accumulate(reversed(sizes[1:]), lambda a, b: a * b, initial=1))[::-1]
    whole = Piece((0,), tuple(Axis(size, (stride,)) for size, stride in zip(sizes, strides, strict=True)))
    parts, _ = _locate(piece, 1, whole)
    for part in _refined(parts, _along_axes, 2):
        extents, steps = [1] * len(sizes), [item_bytes] * len(shape) + [1]
        for axis in part.axes:
            along = axis.steps.index(1, 2) - 2
            extents[along], steps[along] = axis.size, axis.steps[0]
        if (extents[-1], steps[-1]) != (item_bytes, 1) or any(n % item_bytes for n in (part.start[0], *steps[:-1])):
            raise Irregular  # The bytes of an element lie apart.
        in_elements = tuple(step // item_bytes for step in steps[:-1])
        yield Box(part.start[2:-1], tuple(extents[:-1]), part.start[0] // item_bytes, in_elements)


def _along_axes(piece: Piece, first_index: int) -> list[Piece] | None:
    """Splits `piece` by index along an axis that does not follow one axis of the weight in steps of one."""
    seen: set[Vector] = set()
    for axis, (size, steps) in enumerate(piece.axes):
        direction = steps[first_index:]
        if sum(direction) != 1 or direction in seen:
            if size > MOST_PIECES:
                raise Irregular
            return [piece.part(axis, index, 1) for index in range(size)]
        seen.add(direction)
    return None
