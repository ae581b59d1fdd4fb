"""Giving each buffer an address, and using memory again after its last reader, so that it stays in cache."""

import heapq
from collections.abc import Sequence

from cpu_tbe.graph.ir.sizes import Size, most, typical
from cpu_tbe.graph.kernels.base import LINE
from cpu_tbe.graph.lowering.places import Buffer


def _place_fixed(buffers: Sequence[tuple[Buffer, int]]) -> int:
    """Each goes in the smallest gap that it fits."""
    gaps, leaving, end = dict[int, int](), list[tuple[float, int, int]](), 0
    for buffer, size in buffers:
        while leaving and leaving[0][0] < buffer.first:
            _, start, stop = heapq.heappop(leaving)
            before = next((first for first, last in gaps.items() if last == start), start)
            gaps[before] = gaps.pop(stop, stop)
        fitting = [(stop - start, start) for start, stop in gaps.items() if stop - start >= size]
        start = min(fitting)[1] if fitting else next((first for first, last in gaps.items() if last == end), end)
        if (stop := gaps.pop(start, start)) > start + size:
            gaps[start + size] = stop
        buffer.address, end = start, max(end, start + size)
        heapq.heappush(leaving, (buffer.last, start, start + size))
    return end


def place_buffers(buffers: Sequence[Buffer], base: Size) -> Size:
    """Returns the bytes that they take. Those whose sizes follow a length take turns in regions after the others."""
    used = sorted((buffer for buffer in buffers if buffer.first >= 0), key=lambda buffer: buffer.first)
    end: Size = _place_fixed([(x, x.size + -x.size % LINE or LINE) for x in used if isinstance(x.size, int)])
    regions: list[list[Buffer]] = []
    for buffer in (buffer for buffer in used if not isinstance(buffer.size, int)):
        free = [region for region in regions if region[-1].last < buffer.first]
        wanted = typical([buffer.size])
        region = min(free, key=lambda region: abs(typical([region[0].size]) - wanted), default=[])
        regions += [] if region else [region]
        region.append(buffer)
    for region in regions:
        size: Size = 0
        for each in dict.fromkeys(buffer.size for buffer in region):
            size = most(size, each)
        for buffer in region:
            buffer.address = end
        end = end + (size + LINE - 1) // LINE * LINE
    for buffer in used:
        buffer.address = buffer.address + base
    return end
