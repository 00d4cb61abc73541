"""Counts the writes to chosen dicts, with CPython's dict watchers, so that a guard need not compare what they hold.

A watcher must not run Python code, so ours is three instructions that LLVM compiles. Python 3.11 has no watchers.
"""

import ctypes
import functools
import threading
from collections.abc import Iterable
from typing import Any

_DEALLOCATED = 5  # the event PyDict_EVENT_DEALLOCATED
_CALLBACK = f"""
define i32 @count(i32 %event) {{
  %is_write = icmp ne i32 %event, {_DEALLOCATED}
  %step = zext i1 %is_write to i64
  atomicrmw add i64* inttoptr (i64 ADDRESS to i64*), i64 %step seq_cst
  ret i32 0
}}
"""
_count, _lock = ctypes.c_int64(), threading.Lock()


@functools.cache
def _watcher() -> int | None:
    """Install the watcher, and return its id. Return None if there is no LLVM, or no watcher to be had."""
    try:
        from llvmlite import binding

        add = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("PyDict_AddWatcher", ctypes.pythonapi))
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        module = binding.parse_assembly(_CALLBACK.replace("ADDRESS", str(ctypes.addressof(_count))))
        engine = binding.create_mcjit_compiler(module, binding.Target.from_default_triple().create_target_machine())
        watcher = add(engine.get_function_address("count"))
    except (ImportError, AttributeError, OSError, RuntimeError):
        return None
    engine.detach()  # dicts are still written to while Python shuts down, so the code and the counter are never freed
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_count))
    return watcher


def watch(dicts: Iterable[dict[Any, Any]]) -> None:
    """Count the writes to these dicts too, for as long as they live."""
    with _lock:
        watcher = _watcher()
    if watcher is not None:
        add = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.py_object)(("PyDict_Watch", ctypes.pythonapi))
        for each in dicts:
            add(watcher, each)


def count() -> int | None:
    """Return how many writes there have been to all the watched dicts, or None if they cannot be counted."""
    return None if _watcher() is None else _count.value
