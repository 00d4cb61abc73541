"""Device functions that the Triton kernels share.

To get 16-byte vector loads, a kernel loads a [NUM_THREADS, 4 or 8] tile with one row per thread. It then unpacks the
tile into a tuple of per-thread registers, which it can index at compile time.
"""

import triton
import triton.language as tl


@triton.jit
def unpack_columns(tile: tl.tensor, NUM_THREADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Split a [NUM_THREADS, WIDTH] tile into WIDTH (4 or 8) vectors. This only renames registers."""
    even, odd = tl.split(tl.reshape(tile, [NUM_THREADS, WIDTH // 2, 2]))
    if WIDTH == 4:
        c0, c2 = tl.split(even)
        c1, c3 = tl.split(odd)
        columns = (c0, c1, c2, c3)
    else:
        c04, c26 = tl.split(tl.reshape(even, [NUM_THREADS, 2, 2]))
        c15, c37 = tl.split(tl.reshape(odd, [NUM_THREADS, 2, 2]))
        c0, c4 = tl.split(c04)
        c1, c5 = tl.split(c15)
        c2, c6 = tl.split(c26)
        c3, c7 = tl.split(c37)
        columns = (c0, c1, c2, c3, c4, c5, c6, c7)
    return columns


@triton.jit
def pack_columns(c: tl.tuple, START: tl.constexpr, NUM_THREADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Join c[START : START + WIDTH] into a [NUM_THREADS, WIDTH] tile. This is the inverse of `unpack_columns`."""
    if WIDTH == 4:
        even = tl.join(c[START], c[START + 2])
        odd = tl.join(c[START + 1], c[START + 3])
    else:
        even = tl.join(tl.join(c[START], c[START + 4]), tl.join(c[START + 2], c[START + 6]))
        odd = tl.join(tl.join(c[START + 1], c[START + 5]), tl.join(c[START + 3], c[START + 7]))
    return tl.reshape(tl.join(even, odd), [NUM_THREADS, WIDTH])


@triton.jit
def column_parts(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Split a tile into one, two or four parts of WIDTH columns."""
    parts = (tile,)
    for _ in tl.static_range((tile.shape[1] > WIDTH) + (tile.shape[1] > 2 * WIDTH)):
        halves = ()
        for i in tl.static_range(len(parts)):
            pairs = tl.reshape(parts[i], [tile.shape[0], 2, parts[i].shape[1] // 2])
            halves += tl.split(tl.permute(pairs, [0, 2, 1]))
        parts = halves
    return parts


@triton.jit
def rotated(parts: tl.tuple) -> tl.tuple:
    """Move each part forward by one place, for a loop over them. Registers cannot be indexed at run time."""
    later = ()
    for i in tl.static_range(1, len(parts)):
        later += (parts[i],)
    return later + (parts[len(parts) - 1],)  # noqa: RUF005 (Triton has no unpacking)


@triton.jit
def in_range(i: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Return 0 ≤ i < stop, for stop ≥ 0, by one comparison. Integer instructions hold up layers with few channels."""
    return i.to(tl.uint32) < tl.cast(stop, tl.uint32)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to TF32's 11 significant bits. Tensor cores would truncate, and that bias adds up over a model's layers."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Let the next kernel start, then wait for the previous one to finish (programmatic dependent launch, PDL).

    Before this call, a kernel must store nothing, and may load only what no running kernel writes (such as weights).
    """
    if USE_PDL:
        asm: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0"
        tl.inline_asm_elementwise(asm, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
