"""What each slider of a tuning panel sets, and why that matters."""

_BLOCK = "Elements per program. Too few repeat the set-up; too many run out of registers or leave the GPU idle."
_WARPS = "Warps of 32 threads per program. With more, each thread has less to do, and needs fewer registers."
_STAGES = "Loop steps whose loads are in flight at once. More hide the wait for memory, but take shared memory."
_SUM = "Terms of each sum that are added in one step. More make fewer steps, but take shared memory."
_REUSE = "per program. More reuse what is loaded, but take registers."
_CAPTIONS = {
    "block": _BLOCK,
    "block_m": f"Rows of the output {_REUSE}",
    "block_n": f"Columns (channels) of the output {_REUSE}",
    "block_t": f"Time steps {_REUSE}",
    "block_k": _SUM,
    "group_m": "Rows of tiles that run together. More reuse the second matrix while it is in the cache.",
    "split_k": "Programs that share each sum. More fill the GPU on a small output, but their parts must be added.",
    "warps": _WARPS,
    "stages": _STAGES,
    "ctas": "Thread blocks that share one program's work. More allow a larger tile, on an H100 or later.",
    "maxnreg": "The most registers that a thread may use. Fewer let more threads run at once, but may spill.",
    "run": "Outputs per thread at once. More share their inputs, but take registers.",
    "rows": "Rows that are handled together. More share the set-up, but leave less to run in parallel.",
    "outputs": "Outputs per program. More reuse the input, but leave fewer programs to fill the GPU.",
    "tile": "Samples per pass. Too few repeat the set-up; too many outgrow the cache.",
}


def caption_of(key: str) -> str:
    """Return the caption for a key of a config, in any of its usual spellings, or "" if it is not known.

    >>> caption_of("BLOCK_SIZE_K") == caption_of("matmul.block_k") != caption_of("mode")
    True
    """
    words = key.rpartition(".")[2].lower().split("_")
    return _CAPTIONS.get("_".join(word for word in words if word not in ("num", "size")), "")
