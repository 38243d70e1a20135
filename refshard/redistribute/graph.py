"""Torch's least-cost search over placements and shard orders."""

import heapq
import math
from functools import cache
from typing import TypeAlias

from refshard.errors import InputError
from refshard.layout.layout import Layout
from refshard.layout.placements import LINEAR_OPS, REPLICATE, Partial, Placement, Shard
from refshard.redistribute.steps import Move
from refshard.redistribute.topology import GIB, Link

MAX_STATES = 400_000

_State: TypeAlias = int
_DIGIT = 5
"""Bits for one mesh dim's number, counted from 1."""
_DIGIT_MASK = 2**_DIGIT - 1


class _Space:
    """The layouts of one tensor on one mesh, each packed into an int, which makes them cheap to build and to hash.

    Each tensor dim has a field that holds its shard order as a stack of digits, innermost lowest. Above those,
    each mesh dim has a digit for its reduce op, or 0.
    """

    def __init__(self, src: Layout, dst: Layout, itemsize: int, links: list[Link]) -> None:
        self.links, self.total_bytes = links, src.numel * itemsize
        self.ops = sorted({*src.partials.values(), *dst.partials.values()})
        self.mixes_ops = len(self.ops) > 1 and set(self.ops) != LINEAR_OPS
        width = _DIGIT * len(links)
        self.stack_mask = 2**width - 1
        self.stack_shifts = [dim * width for dim in range(src.ndim)]
        self.op_shifts = [src.ndim * width + mesh_dim * _DIGIT for mesh_dim in range(len(links))]
        self.prices = cache(self._prices)
        self.members = cache(self._members)

    def pack(self, layout: Layout) -> _State:
        state = sum(self.ops.index(op) + 1 << self.op_shifts[mesh_dim] for mesh_dim, op in layout.partials.items())
        for order, shift in zip(layout.shard_order, self.stack_shifts):
            state += sum(mesh_dim + 1 << shift + depth * _DIGIT for depth, mesh_dim in enumerate(reversed(order)))
        return state

    def placements(self, state: _State) -> list[Placement]:
        digits = [state >> shift & _DIGIT_MASK for shift in self.op_shifts]
        placements: list[Placement] = [Partial(self.ops[digit - 1]) if digit else REPLICATE for digit in digits]
        for dim, shift in enumerate(self.stack_shifts):
            sharding = self.members(state >> shift & self.stack_mask)
            placements = [Shard(dim) if sharding >> at & 1 else placement for at, placement in enumerate(placements)]
        return placements

    def _members(self, stack: int) -> int:
        """The mesh dims on a stack, as bits."""
        return stack and 1 << (stack & _DIGIT_MASK) - 1 | self.members(stack >> _DIGIT)

    def _prices(self, sharding: int) -> list[tuple[float, ...]]:
        """Per mesh dim: the cost of all-to-all, all-gather, all-reduce and reduce-scatter."""
        gib = self.total_bytes / math.prod(link.ranks for at, link in enumerate(self.links) if sharding >> at & 1) / GIB
        kinds = (Shard(0), Shard(1)), (Shard(0), REPLICATE), (Partial(), REPLICATE), (Partial(), Shard(0))
        return [tuple(link.move_cost(before, after, gib)[0] for before, after in kinds) for link in self.links]

    def neighbours(self, state: _State) -> list[tuple[_State, float]]:
        """The states one move away, with costs, in the order that torch tries them: that order breaks ties."""
        sharding, pushes, pops = 0, [], []
        for shift in self.stack_shifts:
            stack = state >> shift & self.stack_mask
            pushes.append((shift, (stack << _DIGIT) - stack))
            if stack:
                sharding |= self.members(stack)
                pops.append((shift, stack & _DIGIT_MASK, state + ((stack >> _DIGIT) - stack << shift)))
        prices = self.prices(sharding)
        free, reduced = [], []
        for mesh_dim, shift in enumerate(self.op_shifts):
            if op := state >> shift & _DIGIT_MASK:
                reduced.append((mesh_dim + 1, op, state - (op << shift)))
            elif not sharding >> mesh_dim & 1:
                free.append(mesh_dim + 1)
        found = [
            (popped + (room + digit << shift), prices[digit - 1][0])
            for source, digit, popped in pops
            for shift, room in pushes
            if shift != source
        ]
        found += [(popped, prices[digit - 1][1]) for _, digit, popped in pops]
        found += [(done, prices[digit - 1][2]) for digit, _, done in reduced]
        found += [(state + (room + digit << shift), 0.0) for digit in free for shift, room in pushes]
        found += [
            (done + (room + digit << at), prices[digit - 1][3]) for digit, _, done in reduced for at, room in pushes
        ]
        ops = [reduced[0][1]] if self.mixes_ops and reduced else range(1, len(self.ops) + 1)
        found += [(state + (op << self.op_shifts[digit - 1]), 0.0) for digit in free for op in ops]
        return found

    def zero_fills(self, state: _State, goal: _State) -> list[tuple[_State, float]]:
        """The free moves from an innermost shard to a P(sum) that the goal has."""
        found = []
        for shift in self.stack_shifts if "sum" in self.ops else ():
            if stack := state >> shift & self.stack_mask:
                at, op = self.op_shifts[(stack & _DIGIT_MASK) - 1], self.ops.index("sum") + 1
                if goal >> at & _DIGIT_MASK == op:
                    found.append((state + ((stack >> _DIGIT) - stack << shift) + (op << at), 0.0))
        return found


def cheapest_moves(src: Layout, dst: Layout, itemsize: int, links: list[Link], zero_fills: bool = False) -> list[Move]:
    """Dijkstra's search between two unstrided layouts. Only innermost splits can be undone or added."""
    space = _Space(src, dst, itemsize, links)
    start, goal = space.pack(src), space.pack(dst)
    best, came_from = {start: 0.0}, {}
    frontier, pushed = [(0.0, 0, start)], 0
    while True:
        cost, _, state = heapq.heappop(frontier)
        if state == goal:
            break
        if cost > best[state]:
            continue
        if len(best) > MAX_STATES:
            raise InputError(
                f"torch's search from {src} to {dst} passes the limit of {MAX_STATES:,} layouts. "
                "Use fewer mesh or tensor dims, or the direct planner."
            )
        for neighbour, price in space.neighbours(state) + (space.zero_fills(state, goal) if zero_fills else []):
            if neighbour not in best or cost + price < best[neighbour]:
                best[neighbour], came_from[neighbour] = cost + price, state
                pushed += 1
                heapq.heappush(frontier, (cost + price, pushed, neighbour))
    moves = []
    while state != start:
        pairs = enumerate(zip(space.placements(came_from[state]), space.placements(state)))
        moves += [Move(mesh_dim, before, after) for mesh_dim, (before, after) in pairs if before != after]
        state = came_from[state]
    return moves[::-1]
