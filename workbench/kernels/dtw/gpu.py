"""Dynamic time warping in Triton: one program per matrix, which runs a wavefront and then the backtrace.

Each thread owns ROWS rows and computes four columns (a "quad") per step, one step behind the thread above it. So it
uses 16-byte loads, keeps its accumulated costs in registers, and exchanges data with its neighbour once per 4 · ROWS
cells. A matrix taller than ROWS · NUM_THREADS is processed in bands; each stores its bottom row for the next.

A cell's backpointer is 2 · (the column at which its best path entered this row), plus 1 if it entered diagonally. The
backtrace then needs one load per row, not one per cell.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch, warp_size
from .._common.triton_utils import pack_columns, unpack_columns
from .._common.validation import Config, dense_and_aligned

INF = tl.constexpr(float("inf"))
PREFETCH = tl.constexpr(4)  # how many steps ahead the costs are loaded


@triton.jit
def _load_quads(row_ptrs: tl.tuple, ends: tl.tuple, quad: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Load four columns of each of a thread's rows, with infinity outside the matrix."""
    tiles = ()
    for r in tl.static_range(COUNT):
        inside = quad.to(tl.uint32) < ends[r].to(tl.uint32)  # as unsigned, a negative quad is out of range too
        at = (row_ptrs[r] + quad * 4)[:, None] + tl.arange(0, 4)[None, :]
        tiles += (tl.load(at, mask=inside[:, None], other=INF),)
    return tiles


@triton.jit
def _prefetch_l2(ptr: tl.tensor) -> None:
    """Prefetch into L2 (NVIDIA only). A large batch exceeds L2, and a DRAM load takes longer than PREFETCH steps."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ptr], tl.int32, False, 1)


@triton.jit
def _shuffle_up(a: tl.tensor, b: tl.tensor, thread: tl.tensor) -> tl.tuple:
    """Get `a` and `b` from the previous thread. Each gather costs two barriers, so both travel in one 64-bit word."""
    pair = (a.to(tl.uint32, bitcast=True).to(tl.uint64) << 32) | b.to(tl.uint32, bitcast=True).to(tl.uint64)
    pair = tl.gather(pair, tl.maximum(thread - 1, 0), 0)
    return (pair >> 32).to(tl.uint32).to(tl.float32, bitcast=True), pair.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _recurrence(
    cost: tl.tuple, above: tl.tuple, diag: tl.tensor, left: tl.tensor, pointer: tl.tensor, quad: tl.tensor
) -> tl.tuple:
    """Return the accumulated costs and the backpointers of four consecutive cells in a row."""
    totals, pointers = (), ()
    for c in tl.static_range(4):
        entering = tl.minimum(diag, above[c], tl.PropagateNan.ALL)
        here = 8 * quad + 2 * c
        pointer = tl.where(entering < left, tl.where(diag <= above[c], here + 1, here), pointer)
        left, diag = cost[c] + tl.minimum(entering, left, tl.PropagateNan.ALL), above[c]
        totals += (left,)
        pointers += (pointer,)
    return totals, pointers


@triton.jit
def _wavefront(
    cost_ptr: tl.tensor, backpointers_ptr: tl.tensor, edge_ptr: tl.tensor, top: tl.tensor, rows: tl.tensor,
    quads: tl.tensor, ROWS: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the backpointers of the band that starts at row `top`, and return which threads met NaN."""
    thread, four = tl.arange(0, NUM_THREADS), tl.arange(0, 4)[None, :]
    infinity = tl.full([NUM_THREADS], INF, tl.float32)
    row_ptrs, ends, lefts, pointers = (), (), (), ()
    for r in tl.static_range(ROWS):
        row = top + thread * ROWS + r
        row_ptrs += (cost_ptr + tl.minimum(row, rows - 1).to(tl.int64) * quads * 4,)
        ends += (tl.where(row < rows, quads, 0),)
        lefts += (infinity,)
        pointers += (tl.zeros([NUM_THREADS], tl.int32),)
    row_ptrs += (edge_ptr + 0 * thread,)  # thread 0 also reads the previous band's bottom row
    ends += (tl.where((thread == 0) & (top > 0), quads, 0),)
    writes_edge = tl.where((thread == NUM_THREADS - 1) & (top + ROWS * NUM_THREADS < rows), quads, 0)
    bottom = (infinity, infinity, infinity, infinity)  # this thread's last row, one step ago
    first_diag = tl.where((thread == 0) & (top == 0), 0.0, INF)
    prefetched = ()
    for u in tl.static_range(PREFETCH):
        prefetched += _load_quads(row_ptrs, ends, u - thread, ROWS + 1)

    step = 0
    while step <= quads + tl.minimum((rows - top - 1) // ROWS, NUM_THREADS - 1):
        if USE_PTX:  # noqa: SIM102 (this test is made when compiling, and the next when running)
            if (step & 7) == 0:
                for r in tl.static_range(ROWS):
                    _prefetch_l2(row_ptrs[r] + tl.minimum(tl.maximum(step - thread + 16, 0), quads - 1) * 4)
        tiles, prefetched = prefetched, ()
        for u in tl.static_range(PREFETCH):
            quad = step + u - thread
            passed = _shuffle_up(bottom[0], bottom[1], thread) + _shuffle_up(bottom[2], bottom[3], thread)
            edge, above = unpack_columns(tiles[u * (ROWS + 1) + ROWS], NUM_THREADS, 4), ()
            for c in tl.static_range(4):
                above += (tl.where(thread == 0, edge[c], passed[c]),)
            diag, first_diag = first_diag, above[3]
            next_lefts, next_pointers = (), ()
            for r in tl.static_range(ROWS):
                cost = unpack_columns(tiles[u * (ROWS + 1) + r], NUM_THREADS, 4)
                above, row_pointers = _recurrence(cost, above, diag, lefts[r], pointers[r], quad)
                line = backpointers_ptr + step.to(tl.int64) * (ROWS * NUM_THREADS * 4)
                line += (u * ROWS + r) * NUM_THREADS * 4
                tl.store(line + thread[:, None] * 4 + four, pack_columns(row_pointers, 0, NUM_THREADS, 4))
                diag = lefts[r]
                next_lefts += (above[3],)
                next_pointers += (row_pointers[3],)
            last = quad.to(tl.uint32) < writes_edge.to(tl.uint32)
            tl.store(edge_ptr + (quad * 4)[:, None] + four, pack_columns(above, 0, NUM_THREADS, 4), mask=last[:, None])
            bottom, lefts, pointers = above, next_lefts, next_pointers
            prefetched += _load_quads(row_ptrs, ends, quad + PREFETCH, ROWS + 1)
        step += PREFETCH
    # NaN spreads right and down to this cell. So does −∞, which the +∞ past the last column turns into NaN.
    return tl.where(bottom[3] != bottom[3], 1, 0)


@triton.jit
def _load_backpointer(
    backpointers_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, band_size: tl.tensor, ROWS: tl.constexpr,
    NUM_THREADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BAND: tl.constexpr = ROWS * NUM_THREADS
    band, owner = backpointers_ptr + row // BAND * band_size, (row & (BAND - 1)) // ROWS
    line = ((column >> 2) + owner) * ROWS + (row & (ROWS - 1))
    return tl.load(band + (owner * 4 + (column & 3)) + line.to(tl.int64) * (4 * NUM_THREADS))


@triton.jit
def _backtrace(
    backpointers_ptr: tl.tensor, path_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, band_size: tl.tensor,
    ROWS: tl.constexpr, NUM_THREADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write the path backwards from the end of `path_ptr`, and return its start. All threads walk it together."""
    thread = tl.arange(0, NUM_THREADS)
    row, column, at = rows - 1, columns - 1, rows + columns - 2
    pointer = _load_backpointer(backpointers_ptr, row, column, band_size, ROWS, NUM_THREADS)
    nearby, touched = tl.zeros([NUM_THREADS, 2], tl.int32), tl.zeros([NUM_THREADS, 2], tl.int32)
    while row >= 0:
        if (row & (4 * ROWS - 1)) == 0:  # prefetch the backpointers of the rows further up, near this column
            touched |= nearby
            owner = (row & (ROWS * NUM_THREADS - 1)) // ROWS
            lines = tl.maximum(((column >> 2) + owner - 4) * ROWS - tl.minimum(thread, 63), 0).to(tl.int64)
            band = backpointers_ptr + row // (ROWS * NUM_THREADS) * band_size
            nearby_ptrs = band + lines * (4 * NUM_THREADS) + tl.maximum(owner - 8, 0) * 4
            nearby = tl.load(nearby_ptrs[:, None] + 8 * tl.arange(0, 2)[None, :])
        run_length = column - (pointer >> 1) + 1
        leaves_at = tl.maximum((pointer >> 1) - (pointer & 1), 0)  # NaN must not lead outside the matrix
        pointer = _load_backpointer(backpointers_ptr, tl.maximum(row - 1, 0), leaves_at, band_size, ROWS, NUM_THREADS)
        written = 0
        while written < run_length:  # write this row's cells while that load is in flight
            back = written + (thread >> 1)
            place = path_ptr + (thread & 1) + (at - back).to(tl.int64) * 2
            tl.store(place, tl.where((thread & 1) == 0, row, column - back), mask=back < run_length)
            written += NUM_THREADS // 2
        row, column, at = row - 1, leaves_at, at - run_length
    tl.store(backpointers_ptr, tl.max(touched))  # a dummy store, so that the compiler keeps the prefetching loads
    return at + 1


@triton.jit
def dtw_kernel(
    cost_ptr: tl.tensor, scratch_ptr: tl.tensor, path_ptr: tl.tensor, starts_ptr: tl.tensor, table_ptr: tl.tensor,
    rows: tl.int32, columns: tl.int32, scratch: tl.int64,
    ROWS: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Find the path of one matrix, and store its start in `starts_ptr`, or −1 for NaN or −∞.

    `rows` = 0 means a ragged batch: each line of `table_ptr` then gives a matrix's size and its buffer offsets. Offsets
    into the cost and scratch buffers count quads.
    """
    matrix = tl.program_id(0).to(tl.int64)
    cost_at, scratch_at, path_at = matrix * rows * ((columns + 3) // 4), matrix * scratch, matrix * (rows + columns - 1)
    if rows == 0:
        line = table_ptr + 5 * matrix
        rows, columns = tl.load(line).to(tl.int32), tl.load(line + 1).to(tl.int32)
        cost_at, scratch_at, path_at = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
    BAND: tl.constexpr = ROWS * NUM_THREADS
    quads = (columns + 3) // 4
    edge_ptr = (scratch_ptr + scratch_at * 4).to(tl.pointer_type(tl.float32))
    backpointers_ptr = scratch_ptr + (scratch_at + quads) * 4
    band_size = (quads + NUM_THREADS + PREFETCH).to(tl.int64) * (BAND * 4)

    bad = tl.zeros([NUM_THREADS], tl.int32)
    top = 0
    while top < rows:
        band = backpointers_ptr + top // BAND * band_size
        bad |= _wavefront(cost_ptr + cost_at * 4, band, edge_ptr, top, rows, quads, ROWS, NUM_THREADS, USE_PTX)
        tl.debug_barrier()
        top += BAND
    start = _backtrace(backpointers_ptr, path_ptr + path_at * 2, rows, columns, band_size, ROWS, NUM_THREADS)
    tl.store(starts_ptr + matrix, tl.where(tl.max(bad) > 0, -1, path_at + start))


def _pack(costs: Tensor | Sequence[Tensor]) -> Tensor:
    """Return all matrices in one aligned float32 buffer, with rows padded to a multiple of 4.

    The result is usually a view.
    """
    blocks = [costs] if isinstance(costs, Tensor) else costs
    padded = [torch.nn.functional.pad(block, (0, pad)) if (pad := -block.shape[-1] % 4) else block for block in blocks]
    joined = padded[0] if len(padded) == 1 else torch.cat([block.reshape(-1) for block in padded])
    return dense_and_aligned(joined.float())


def make_launch(costs: Tensor | Sequence[Tensor], config: Config) -> tuple[Launch, Sequence[int]]:
    """Return the launch, and where each path will end in its path buffer."""
    cost = _pack(costs)
    threads = config["warps"] * warp_size(cost.device)
    band = config["rows"] * threads

    def sizes(rows: int, columns: int) -> tuple[int, int, int]:
        """Return a matrix's sizes in the cost, scratch (a bottom row, then the backpointers) and path buffers."""
        quads = cdiv(columns, 4)
        return rows * quads, quads + cdiv(rows, band) * band * (quads + threads + PREFETCH.value), rows + columns - 1

    if isinstance(costs, Tensor):
        count, rows, columns = costs.shape
        _, scratch, longest = sizes(rows, columns)
        ends: Sequence[int] = range(longest, (count + 1) * longest, longest)
        table = starts = cost.new_empty(count, dtype=torch.int64)  # no table is read
        scalars, scratch = (rows, columns, scratch), count * scratch
    else:
        shapes = np.array([matrix.shape for matrix in costs], np.int64)
        places = np.cumsum([(0, 0, 0), *(sizes(*shape) for shape in shapes.tolist())], axis=0, dtype=np.int64)
        table = torch.from_numpy(np.hstack([shapes, places[:-1]])).to(cost.device)
        ends, starts = places[1:, 2].tolist(), table.new_empty(len(shapes))
        scalars, scratch = (0, 0, 0), int(places[-1, 1])
    tensors = (cost, cost.new_empty(4 * scratch, dtype=torch.int32), starts.new_empty(2 * ends[-1]), starts, table)
    return Launch(dtw_kernel, len(ends), tensors, scalars, (config["rows"],), config["warps"], (0, 1, 2)), ends


def paths(costs: Tensor | Sequence[Tensor], config: Config) -> list[Tensor | None]:
    """Return the path of each matrix, or None for one that holds NaN or −∞. It takes one launch and one small copy."""
    launch, ends = make_launch(costs, config)
    launch.run()
    view, starts = launch.tensors[2].as_strided, launch.tensors[3].tolist()
    return [view((2, end - at), (1, 2), 2 * at) if at >= 0 else None for at, end in zip(starts, ends, strict=True)]
