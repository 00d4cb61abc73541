"""Dynamic time warping in Triton: one program a matrix, which sweeps a wavefront and then walks back.

A thread owns ROWS rows and takes four columns a step, one step behind the thread above it. So it loads 16 bytes at a
time, keeps its totals in registers, and talks to its neighbour once for 4 · ROWS cells. A matrix with more rows than
the threads hold goes in bands, each of which leaves its last totals for the next.

A cell records not its last step but its row's entry: 2 · the column at which the path to it came into the row, plus 1
if it came diagonally. The way back then takes one load a row, not one a cell.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..hints import Config
from ..launch import Launch, lanes_a_warp
from ..tiles import columns_of, tile_of

INF = tl.constexpr(float("inf"))


@triton.jit
def _costs(COST: tl.tensor, row: tl.tensor, quad: tl.tensor, rows: tl.tensor, quads: tl.tensor) -> tl.tensor:
    """Four columns for each thread, and infinity outside the matrix."""
    inside = (row < rows) & (quad >= 0) & (quad < quads)
    at = ((row.to(tl.int64) * quads + quad) * 4)[:, None] + tl.arange(0, 4)[None, :]
    return tl.load(COST + at, mask=inside[:, None], other=INF)


@triton.jit
def _sweep(
    COST: tl.tensor, ENTRIES: tl.tensor, EDGE: tl.tensor, top: tl.tensor, rows: tl.tensor, quads: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Record the entries of the band that starts at row `top`. Returns which threads met NaN or −∞."""
    lane, four = tl.arange(0, LANES), tl.arange(0, 4)[None, :]
    nowhere = tl.full([LANES], INF, tl.float32)
    lefts, entries, costs = (), (), ()
    for r in tl.static_range(ROWS):
        lefts += (nowhere,)
        entries += (tl.zeros([LANES], tl.int32),)
        costs += (_costs(COST, top + lane * ROWS + r, -lane, rows, quads),)
    bottom = (nowhere, nowhere, nowhere, nowhere)  # this thread's last row, one step ago
    first_corner = tl.where((lane == 0) & (top == 0), 0.0, INF)
    edge_rows = tl.where(top > 0, 1, 0)  # EDGE is a matrix of one row, which only thread 0 sees
    edge = _costs(EDGE, lane, -lane, edge_rows, quads)
    bad = lane < 0

    step = 0
    while step < quads + tl.minimum((rows - top - 1) // ROWS, LANES - 1):
        quad = step - lane
        from_edge, edge = columns_of(edge, LANES, 4), _costs(EDGE, lane, quad + 1, edge_rows, quads)
        next_costs = ()
        for r in tl.static_range(ROWS):  # asked for now, and needed in the next step
            next_costs += (_costs(COST, top + lane * ROWS + r, quad + 1, rows, quads),)
        above = ()
        for c in tl.static_range(4):
            above += (tl.where(lane == 0, from_edge[c], tl.gather(bottom[c], tl.maximum(lane - 1, 0), 0)),)
        corner, first_corner = first_corner, above[3]

        next_lefts, next_entries = (), ()
        for r in tl.static_range(ROWS):
            cost, left, entry = columns_of(costs[r], LANES, 4), lefts[r], entries[r]
            totals, entered = (), ()
            for c in tl.static_range(4):
                entering = tl.minimum(corner, above[c])
                entry = tl.where(entering < left, 8 * quad + 2 * c + (corner <= above[c]).to(tl.int32), entry)
                left, corner = cost[c] + tl.minimum(entering, left), above[c]
                bad |= ~(cost[c] > -INF)
                totals += (left,)
                entered += (entry,)
            at = ((step.to(tl.int64) * ROWS + r) * LANES + lane) * 4
            tl.store(ENTRIES + at[:, None] + four, tile_of(entered, 0, LANES, 4))
            above, corner = totals, lefts[r]
            next_lefts += (left,)
            next_entries += (entry,)
        last = (lane == LANES - 1) & (quad >= 0) & (quad < quads)
        tl.store(EDGE + (quad * 4)[:, None] + four, tile_of(above, 0, LANES, 4), mask=last[:, None])
        bottom, lefts, entries, costs = above, next_lefts, next_entries, next_costs
        step += 1
    return bad


@triton.jit
def dtw_kernel(
    COST: tl.tensor, ENTRIES: tl.tensor, EDGE: tl.tensor, PATH: tl.tensor, TABLE: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """A line of TABLE gives a matrix's rows, its columns and its place in each buffer, and receives the path's start."""
    TABLE += tl.program_id(0).to(tl.int64) * 7
    rows, columns = tl.load(TABLE).to(tl.int32), tl.load(TABLE + 1).to(tl.int32)
    COST += tl.load(TABLE + 2) * 4
    ENTRIES += tl.load(TABLE + 3) * 4
    EDGE += tl.load(TABLE + 4) * 4
    BAND: tl.constexpr = ROWS * LANES
    quads = (columns + 3) // 4
    band_size = (quads + LANES).to(tl.int64) * (BAND * 4)

    bad, top = tl.zeros([LANES], tl.int32), 0
    while top < rows:
        bad |= _sweep(COST, ENTRIES + top // BAND * band_size, EDGE, top, rows, quads, ROWS, LANES).to(tl.int32)
        tl.debug_barrier()
        top += BAND

    # Back from the last cell. Every thread follows the entries, and together they write each row's stretch.
    row, column = rows - 1, columns - 1
    at = tl.load(TABLE + 5) + rows + columns - 2
    while row >= 0:
        owner = row % BAND // ROWS
        quad = ((column // 4 + owner).to(tl.int64) * ROWS + row % ROWS) * LANES + owner
        entry = tl.load(ENTRIES + row // BAND * band_size + quad * 4 + column % 4)
        stretch, written = column - (entry >> 1) + 1, 0
        while written < stretch:
            back = written + tl.arange(0, LANES)
            tl.store(PATH + (at - back) * 2, row, mask=back < stretch)
            tl.store(PATH + (at - back) * 2 + 1, column - back, mask=back < stretch)
            written += LANES
        at -= stretch
        row, column = row - 1, tl.maximum((entry >> 1) - (entry & 1), 0)  # NaN must not lead outside the matrix
    tl.store(TABLE + 6, tl.where(tl.max(bad) > 0, -1, at + 1))


def _packed(costs: Tensor | Sequence[Tensor]) -> Tensor:
    """All the matrices in one float32 buffer, with each row padded to whole quads. Most tensors are that already."""
    blocks = [costs] if isinstance(costs, Tensor) else costs
    padded = [torch.nn.functional.pad(block, (0, pad)) if (pad := -block.shape[-1] % 4) else block for block in blocks]
    joined = padded[0] if len(padded) == 1 else torch.cat([block.reshape(-1) for block in padded])
    joined = joined.resolve_neg().float().contiguous()
    return joined.clone() if joined.data_ptr() % 16 else joined


def plan(costs: Tensor | Sequence[Tensor], hints: Config) -> Launch:
    shapes = [costs.shape[1:]] * len(costs) if isinstance(costs, Tensor) else [cost.shape for cost in costs]
    lanes = hints["warps"] * lanes_a_warp(costs[0].device)
    band, table = hints["rows"] * lanes, []
    cost_at = entries_at = edge_at = path_at = 0  # in quads, but for the path
    for rows, columns in shapes:
        table += [rows, columns, cost_at, entries_at, edge_at, path_at, 0]
        quads = -(-columns // 4)
        cost_at += rows * quads
        entries_at += -(-rows // band) * band * (quads + lanes)
        edge_at += quads
        path_at += rows + columns - 1
    cost = _packed(costs)
    entries, edge = cost.new_empty(4 * entries_at, dtype=torch.int32), cost.new_empty(4 * edge_at)
    tensors = (cost, entries, edge, cost.new_empty((path_at, 2), dtype=torch.int64), torch.tensor(table).to(cost.device))
    return Launch(dtw_kernel, len(shapes), tensors, (), (hints["rows"],), hints["warps"], (0, 1, 2, 3))


def paths(costs: Tensor | Sequence[Tensor], hints: Config) -> list[Tensor | None]:
    """None for a matrix that holds NaN or −∞. All go in one launch, and only the paths' lengths visit the host."""
    launch = plan(costs, hints)
    launch.run()
    path, table = launch.tensors[3].T, launch.tensors[4].tolist()
    ends = [*table[12::7], path.shape[1]]
    return [path[:, start:end] if start >= 0 else None for start, end in zip(table[6::7], ends, strict=True)]
