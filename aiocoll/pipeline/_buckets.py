"""Arrays that move as one group: small host arrays packed by dtype, and the rest where they lie."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from aiocoll import Channel, Communicator, Group
from aiocoll.pipeline._views import HostArray, Spec

# Copying this much holds the loop for about as long as issuing an operation for it would.
LARGEST_PACKED = 64 * 2**10
# Well inside what one group can describe, even for arrays with many axes.
MOST_MEMBERS = 2048
# Unpacking gives the loop a turn after this many bytes. An array's overhead counts as bytes too.
_BYTES_IN_A_STEP = 2**20
_OVERHEAD_OF_AN_ARRAY = 2**11

Issue = Callable[[Group, Any], object]


class Buffers:
    """A flat array for each dtype, and each packed array's slot in one."""

    def __init__(self, flats: list[HostArray], slots: dict[int, HostArray]) -> None:
        self.flats, self.slots = flats, slots


class Bucket:
    def __init__(self, specs: Mapping[int, Spec]) -> None:
        self.indices = tuple(specs)
        self.loose: list[int] = []
        self._places: dict[Any, list[tuple[int, Any, int]]] = {}  # index, shape and offset
        self._sizes: dict[Any, int] = {}
        self._steps: list[list[int]] = [[]]
        cost = 0
        for index, spec in specs.items():
            if not (spec.on_host and 0 < spec.nbytes <= LARGEST_PACKED) or spec.dtype.hasobject:
                self.loose.append(index)
                continue
            offset = self._sizes.get(spec.dtype, 0)
            self._places.setdefault(spec.dtype, []).append((index, spec.shape, offset))
            self._sizes[spec.dtype] = offset + spec.nbytes
            if cost >= _BYTES_IN_A_STEP:
                self._steps.append([])
                cost = 0
            self._steps[-1].append(index)
            cost += spec.nbytes + _OVERHEAD_OF_AN_ARRAY

    def allocate(self) -> Buffers:
        flats, slots = [], {}
        for dtype, places in self._places.items():
            flats.append(flat := np.empty(self._sizes[dtype] // dtype.itemsize, dtype))
            for index, shape, offset in places:
                slots[index] = np.ndarray(shape, dtype, flat, offset)
        return Buffers(flats, slots)

    def members(self, buffers: Buffers, arrays: Sequence[Any]) -> list[tuple[int, Any]]:
        """Return what to issue, each with the index of an array to blame if it is refused."""
        firsts = [places[0][0] for places in self._places.values()]
        return [*zip(firsts, buffers.flats, strict=True), *((i, arrays[i]) for i in self.loose)]

    def unpack(self, buffers: Buffers, views: Sequence[Any]) -> Iterator[bool]:
        slots = buffers.slots
        for step in self._steps:
            if step is not self._steps[0]:
                yield True
            for index in step:
                views[index][...] = slots[index]


def issue_group(
    subject: str,
    scope: Communicator | Channel,
    members: Sequence[tuple[int, Any]],
    issue: Issue,
    stamp: HostArray | None = None,
) -> Group:
    with scope.group() as group:
        if stamp is not None:
            group.broadcast(stamp)
        for index, array in members:
            try:
                issue(group, array)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{subject}: for arrays[{index}], {error}") from None
    return group


def cut_into_buckets(specs: Sequence[Spec], bucket_bytes: int) -> list[Bucket]:
    """Keep neighbours together, since a backward pass produces them at about the same time."""
    runs: list[dict[int, Spec]] = []
    filled = math.inf
    for index, spec in enumerate(specs):
        if filled + spec.nbytes > bucket_bytes or len(runs[-1]) == MOST_MEMBERS:
            runs.append({})
            filled = 0
        runs[-1][index] = spec
        filled += spec.nbytes
    return [Bucket(run) for run in runs]
