"""What Triton kernels share. Mostly: a thread loads 16 bytes as one row of a tile, and works on each value by name."""

import triton
import triton.language as tl


@triton.jit
def columns_of(tile: tl.tensor, LANES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A [LANES, 4 or 8] tile as that many vectors. This only renames registers."""
    even, odd = tl.split(tl.reshape(tile, [LANES, WIDTH // 2, 2]))
    if WIDTH == 4:
        c0, c2 = tl.split(even)
        c1, c3 = tl.split(odd)
        columns = (c0, c1, c2, c3)
    else:
        c04, c26 = tl.split(tl.reshape(even, [LANES, 2, 2]))
        c15, c37 = tl.split(tl.reshape(odd, [LANES, 2, 2]))
        c0, c4 = tl.split(c04)
        c1, c5 = tl.split(c15)
        c2, c6 = tl.split(c26)
        c3, c7 = tl.split(c37)
        columns = (c0, c1, c2, c3, c4, c5, c6, c7)
    return columns


@triton.jit
def tile_of(c: tl.tuple, AT: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The inverse of `columns_of`, for the WIDTH vectors from c[AT] on."""
    if WIDTH == 4:
        even = tl.join(c[AT], c[AT + 2])
        odd = tl.join(c[AT + 1], c[AT + 3])
    else:
        even = tl.join(tl.join(c[AT], c[AT + 4]), tl.join(c[AT + 2], c[AT + 6]))
        odd = tl.join(tl.join(c[AT + 1], c[AT + 5]), tl.join(c[AT + 3], c[AT + 7]))
    return tl.reshape(tl.join(even, odd), [LANES, WIDTH])


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """In an `early` launch: let the next kernel start, and wait for the last one to finish."""
    if EARLY:
        asm: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0"
        tl.inline_asm_elementwise(asm, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
