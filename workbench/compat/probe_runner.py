"""Runs probes in a child process. A crash or a hang becomes a finding, and a new child takes up the rest."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from . import simulation
from .environment import whole_path
from .findings import START, Finding, with_remedy
from .machine import Machine, cpu_only
from .workaround import active

MARK = "workbench-probe: "
TIMEOUT = 60.0
_START = (  # it ends at once, as a broken driver can hang while it shuts down
    "import json, os, sys; order = json.loads(sys.stdin.readline()); sys.path[:] = order['path']; "
    "from workbench.compat.probe_worker import main; main(order); os._exit(0)"
)


@dataclass
class Outcome:
    machine: Machine = field(default_factory=cpu_only)
    versions: dict[str, str | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def _listen(output: IO[bytes], news: "queue.Queue[Any]", last_words: deque[str]) -> None:
    """A failing kernel can print without end, so only the last line is kept."""
    with output:
        for raw in iter(lambda: output.readline(1 << 16), b""):
            line = raw.decode(errors="replace").strip()
            if line.startswith(MARK):
                news.put(json.loads(line.removeprefix(MARK)))
                last_words.clear()
            elif line:
                last_words.append(line[:300])
    news.put(None)


def _ending(status: int) -> str:
    """
    >>> _ending(-11), _ending(0xC0000005), _ending(1)
    ('signal SIGSEGV', 'status 0xC0000005', 'status 1')
    """
    if -status in set(signal.Signals):
        return f"signal {signal.Signals(-status).name}"
    return f"status 0x{status:X}" if status > 255 else f"status {status}"


def _kill(child: "subprocess.Popen[bytes]") -> None:
    """With the compilers that it started. One that is stuck in the driver cannot be waited for."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        child.wait(5)


def _one_child(order: dict[str, Any], timeout: float, outcome: Outcome) -> bool:
    """Add to the outcome, and tell whether anything is left for another child."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-c", _START]
    streams: dict[str, Any] = {"stdin": pipe, "stdout": pipe, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(command, env=os.environ | whole_path, start_new_session=True, **streams)
    news: queue.Queue[Any] = queue.Queue()
    last_words: deque[str] = deque(maxlen=1)
    step: Sequence[str] | None = ("", START)
    try:
        threading.Thread(target=_listen, args=(child.stdout, news, last_words), daemon=True).start()
        assert child.stdin is not None
        with contextlib.suppress(OSError), child.stdin:  # if it has died already, that is found below
            child.stdin.write(json.dumps(order).encode())
        while True:
            limit = timeout if step and step[0] else max(timeout, TIMEOUT)  # a short limit is for the probes alone
            if (item := _next(news, child, limit)) is None:
                break
            step = item.get("step", None if "finding" in item else step)
            outcome.versions = item.get("versions", outcome.versions)
            if "machine" in item:
                outcome.machine = Machine(*item["machine"])
            if "finding" in item:
                outcome.findings.append(Finding(*item["finding"]))
            if "finished" in item:
                return False
        status = child.poll()
    finally:
        _kill(child)
    if step is not None:
        what = f"no answer in {limit:g} s" if status is None else f"the process ended with {_ending(status)}"
        detail = what + "".join(f", after: {line}" for line in last_words)
        outcome.findings.append(Finding(step[0], step[1], "timed out" if status is None else "crashed", detail))
    return step != ("", START)


def _next(news: "queue.Queue[Any]", child: "subprocess.Popen[bytes]", limit: float) -> dict[str, Any] | None:
    """None if the child has ended or the time is up. It waits in short steps, which Ctrl-C can break on Windows."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            if (item := news.get(timeout=0.2)) is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(5)
            return item
    return None


def examine(
    probes: Sequence[str] | None = None, *, full: bool = False, timeout: float = TIMEOUT, persist: bool = True
) -> Outcome:
    """The child has this process's variables, workarounds and simulation. The default is every probe.

    Without `persist`, the first crash or hang ends it.
    """
    outcome = Outcome()
    order = {"path": list(map(str, sys.path)), "workarounds": list(active), "simulate": bool(simulation.running)}
    order |= {"probes": probes, "full": full}
    while _one_child({**order, "done": [finding[:2] for finding in outcome.findings]}, timeout, outcome) and persist:
        pass
    outcome.findings = [with_remedy(finding, outcome.machine.platform, active) for finding in outcome.findings]
    return outcome
