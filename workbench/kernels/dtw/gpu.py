"""Dynamic time warping in Triton: one program a matrix, which sweeps a wavefront and then walks back.

A thread owns ROWS rows and takes four columns a step, one step behind the thread above it. So it loads 16 bytes at a
time, keeps its totals in registers, and talks to its neighbour once for 4 · ROWS cells. A matrix with more rows than
the threads hold goes in bands, each of which leaves its last totals for the next.

A cell records not its last step but its row's entry: 2 · the column at which the path to it came into the row, plus 1
if it came diagonally. The way back then takes one load a row, not one a cell.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.launch import Launch, lanes_a_warp
from .._common.triton_utils import columns_of, tile_of
from .._common.validation import Config

INF = tl.constexpr(float("inf"))
AHEAD = tl.constexpr(4)  # steps between asking for costs and using them


@triton.jit
def _fetch(STARTS: tl.tuple, ends: tl.tuple, quad: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Four columns of each row that a thread reads, and infinity outside the matrix."""
    tiles = ()
    for r in tl.static_range(COUNT):
        inside = quad.to(tl.uint32) < ends[r].to(tl.uint32)  # which a negative number is not
        at = (STARTS[r] + quad * 4)[:, None] + tl.arange(0, 4)[None, :]
        tiles += (tl.load(at, mask=inside[:, None], other=INF),)
    return tiles


@triton.jit
def _prefetch(AT: tl.tensor) -> None:
    """NVIDIA only. A batch outgrows the cache, and a trip to memory takes longer than AHEAD steps."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [AT], tl.int32, False, 1)


@triton.jit
def _from_above(a: tl.tensor, b: tl.tensor, lane: tl.tensor) -> tl.tuple:
    """Two values of the thread before. An exchange costs two barriers whatever its width, so they travel as one."""
    pair = (a.to(tl.uint32, bitcast=True).to(tl.uint64) << 32) | b.to(tl.uint32, bitcast=True).to(tl.uint64)
    pair = tl.gather(pair, tl.maximum(lane - 1, 0), 0)
    return (pair >> 32).to(tl.uint32).to(tl.float32, bitcast=True), pair.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _cells(
    cost: tl.tuple, above: tl.tuple, corner: tl.tensor, left: tl.tensor, entry: tl.tensor, quad: tl.tensor
) -> tl.tuple:
    """The totals and entries of four cells in a row. This is the whole recurrence."""
    totals, entries = (), ()
    for c in tl.static_range(4):
        entering = tl.minimum(corner, above[c], tl.PropagateNan.ALL)
        here = 8 * quad + 2 * c
        entry = tl.where(entering < left, tl.where(corner <= above[c], here + 1, here), entry)
        left, corner = cost[c] + tl.minimum(entering, left, tl.PropagateNan.ALL), above[c]
        totals += (left,)
        entries += (entry,)
    return totals, entries


@triton.jit
def _sweep(
    COST: tl.tensor, ENTRIES: tl.tensor, EDGE: tl.tensor, top: tl.tensor, rows: tl.tensor, quads: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Record the entries of the band that starts at row `top`. Returns which threads met NaN."""
    lane, four = tl.arange(0, LANES), tl.arange(0, 4)[None, :]
    nowhere = tl.full([LANES], INF, tl.float32)
    STARTS, ends, lefts, entries = (), (), (), ()
    for r in tl.static_range(ROWS):
        row = top + lane * ROWS + r
        STARTS += (COST + tl.minimum(row, rows - 1).to(tl.int64) * quads * 4,)
        ends += (tl.where(row < rows, quads, 0),)
        lefts += (nowhere,)
        entries += (tl.zeros([LANES], tl.int32),)
    STARTS += (EDGE + 0 * lane,)  # the first thread also reads the last totals of the band before
    ends += (tl.where((lane == 0) & (top > 0), quads, 0),)
    writes_edge = tl.where((lane == LANES - 1) & (top + ROWS * LANES < rows), quads, 0)
    bottom = (nowhere, nowhere, nowhere, nowhere)  # this thread's last row, one step ago
    first_corner = tl.where((lane == 0) & (top == 0), 0.0, INF)
    coming = ()
    for u in tl.static_range(AHEAD):
        coming += _fetch(STARTS, ends, u - lane, ROWS + 1)

    step = 0
    while step <= quads + tl.minimum((rows - top - 1) // ROWS, LANES - 1):
        if NVIDIA:  # noqa: SIM102 (this test is made when compiling, and the next when running)
            if (step & 7) == 0:
                for r in tl.static_range(ROWS):
                    _prefetch(STARTS[r] + tl.minimum(tl.maximum(step - lane + 16, 0), quads - 1) * 4)
        tiles, coming = coming, ()
        for u in tl.static_range(AHEAD):
            quad = step + u - lane
            passed = _from_above(bottom[0], bottom[1], lane) + _from_above(bottom[2], bottom[3], lane)
            edge, above = columns_of(tiles[u * (ROWS + 1) + ROWS], LANES, 4), ()
            for c in tl.static_range(4):
                above += (tl.where(lane == 0, edge[c], passed[c]),)
            corner, first_corner = first_corner, above[3]
            next_lefts, next_entries = (), ()
            for r in tl.static_range(ROWS):
                cost = columns_of(tiles[u * (ROWS + 1) + r], LANES, 4)
                above, entered = _cells(cost, above, corner, lefts[r], entries[r], quad)
                line = ENTRIES + step.to(tl.int64) * (ROWS * LANES * 4) + (u * ROWS + r) * LANES * 4
                tl.store(line + lane[:, None] * 4 + four, tile_of(entered, 0, LANES, 4))
                corner = lefts[r]
                next_lefts += (above[3],)
                next_entries += (entered[3],)
            last = quad.to(tl.uint32) < writes_edge.to(tl.uint32)
            tl.store(EDGE + (quad * 4)[:, None] + four, tile_of(above, 0, LANES, 4), mask=last[:, None])
            bottom, lefts, entries = above, next_lefts, next_entries
            coming += _fetch(STARTS, ends, quad + AHEAD, ROWS + 1)
        step += AHEAD
    # NaN spreads right and down, and so does −∞, which the infinity beyond the last column turns into NaN.
    return tl.where(bottom[3] != bottom[3], 1, 0)


@triton.jit
def _entry(
    ENTRIES: tl.tensor, row: tl.tensor, column: tl.tensor, band_size: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    BAND: tl.constexpr = ROWS * LANES
    band, owner = ENTRIES + row // BAND * band_size, (row & (BAND - 1)) // ROWS
    line = ((column >> 2) + owner) * ROWS + (row & (ROWS - 1))
    return tl.load(band + (owner * 4 + (column & 3)) + line.to(tl.int64) * (4 * LANES))


@triton.jit
def _walk_back(
    ENTRIES: tl.tensor, PATH: tl.tensor, rows: tl.tensor, columns: tl.tensor, band_size: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write the path at the end of PATH, and return where it starts. Every thread follows the same entries."""
    lane = tl.arange(0, LANES)
    row, column, at = rows - 1, columns - 1, rows + columns - 2
    entry = _entry(ENTRIES, row, column, band_size, ROWS, LANES)
    nearby, touched = tl.zeros([LANES, 2], tl.int32), tl.zeros([LANES, 2], tl.int32)
    while row >= 0:
        if (row & (4 * ROWS - 1)) == 0:  # bring the rows of four threads further up into the cache, near this column
            touched |= nearby
            owner = (row & (ROWS * LANES - 1)) // ROWS
            lines = tl.maximum(((column >> 2) + owner - 4) * ROWS - tl.minimum(lane, 63), 0).to(tl.int64)
            theirs = ENTRIES + row // (ROWS * LANES) * band_size + lines * (4 * LANES) + tl.maximum(owner - 8, 0) * 4
            nearby = tl.load(theirs[:, None] + 8 * tl.arange(0, 2)[None, :])
        stretch = column - (entry >> 1) + 1
        leaves_at = tl.maximum((entry >> 1) - (entry & 1), 0)  # NaN must not lead outside the matrix
        entry = _entry(ENTRIES, tl.maximum(row - 1, 0), leaves_at, band_size, ROWS, LANES)
        written = 0
        while written < stretch:  # while that load is on its way
            back = written + (lane >> 1)
            place = PATH + (lane & 1) + (at - back).to(tl.int64) * 2
            tl.store(place, tl.where((lane & 1) == 0, row, column - back), mask=back < stretch)
            written += LANES // 2
        row, column, at = row - 1, leaves_at, at - stretch
    tl.store(ENTRIES, tl.max(touched))  # of no use, but that the compiler must keep those loads
    return at + 1


@triton.jit
def dtw_kernel(
    COST: tl.tensor, WORK: tl.tensor, PATH: tl.tensor, STARTS: tl.tensor, TABLE: tl.tensor,
    rows: tl.int32, columns: tl.int32, work: tl.int64,
    ROWS: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """With `rows` = 0 the matrices differ, and a line of TABLE gives the size of each and its place in the buffers.

    Places in COST and WORK are counted in quads. STARTS receives where each path starts, or −1 for NaN or −∞.
    """
    matrix = tl.program_id(0).to(tl.int64)
    cost_at, work_at, path_at = matrix * rows * ((columns + 3) // 4), matrix * work, matrix * (rows + columns - 1)
    if rows == 0:
        line = TABLE + 5 * matrix
        rows, columns = tl.load(line).to(tl.int32), tl.load(line + 1).to(tl.int32)
        cost_at, work_at, path_at = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
    BAND: tl.constexpr = ROWS * LANES
    quads = (columns + 3) // 4
    EDGE = (WORK + work_at * 4).to(tl.pointer_type(tl.float32))
    ENTRIES = WORK + (work_at + quads) * 4
    band_size = (quads + LANES + AHEAD).to(tl.int64) * (BAND * 4)

    bad = tl.zeros([LANES], tl.int32)
    top = 0
    while top < rows:
        band = ENTRIES + top // BAND * band_size
        bad |= _sweep(COST + cost_at * 4, band, EDGE, top, rows, quads, ROWS, LANES, NVIDIA)
        tl.debug_barrier()
        top += BAND
    start = _walk_back(ENTRIES, PATH + path_at * 2, rows, columns, band_size, ROWS, LANES)
    tl.store(STARTS + matrix, tl.where(tl.max(bad) > 0, -1, path_at + start))


def _packed(costs: Tensor | Sequence[Tensor]) -> Tensor:
    """All the matrices in one float32 buffer, with each row padded to whole quads. Most tensors are that already."""
    blocks = [costs] if isinstance(costs, Tensor) else costs
    padded = [torch.nn.functional.pad(block, (0, pad)) if (pad := -block.shape[-1] % 4) else block for block in blocks]
    joined = padded[0] if len(padded) == 1 else torch.cat([block.reshape(-1) for block in padded])
    joined = joined.resolve_neg().float().contiguous()
    return joined.clone() if joined.data_ptr() % 16 else joined


def plan(costs: Tensor | Sequence[Tensor], hints: Config) -> tuple[Launch, Sequence[int]]:
    """The launch, and where each path will end."""
    cost = _packed(costs)
    lanes = hints["warps"] * lanes_a_warp(cost.device)
    band = hints["rows"] * lanes

    def sizes(rows: int, columns: int) -> tuple[int, int, int]:
        """In COST, in WORK (the edge, then the bands' entries) and in PATH."""
        quads = -(-columns // 4)
        return rows * quads, quads + -(-rows // band) * band * (quads + lanes + AHEAD.value), rows + columns - 1

    if isinstance(costs, Tensor):
        count, rows, columns = costs.shape
        _, work, longest = sizes(rows, columns)
        ends: Sequence[int] = range(longest, (count + 1) * longest, longest)
        table = starts = cost.new_empty(count, dtype=torch.int64)  # no table is read
        integers, work = (rows, columns, work), count * work
    else:
        shapes = np.array([matrix.shape for matrix in costs], np.int64)
        places = np.cumsum([(0, 0, 0), *(sizes(*shape) for shape in shapes.tolist())], axis=0, dtype=np.int64)
        table = torch.from_numpy(np.hstack([shapes, places[:-1]])).to(cost.device)
        ends, starts = places[1:, 2].tolist(), table.new_empty(len(shapes))
        integers, work = (0, 0, 0), int(places[-1, 1])
    tensors = (cost, cost.new_empty(4 * work, dtype=torch.int32), starts.new_empty(2 * ends[-1]), starts, table)
    return Launch(dtw_kernel, len(ends), tensors, integers, (hints["rows"],), hints["warps"], (0, 1, 2)), ends


def paths(costs: Tensor | Sequence[Tensor], hints: Config) -> list[Tensor | None]:
    """None for a matrix that holds NaN or −∞. All go in one launch, and only the paths' starts visit the host."""
    launch, ends = plan(costs, hints)
    launch.run()
    view, starts = launch.tensors[2].as_strided, launch.tensors[3].tolist()
    return [view((2, end - at), (1, 2), 2 * at) if at >= 0 else None for at, end in zip(starts, ends, strict=True)]
