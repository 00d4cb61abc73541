"""Runs the probes in a child process. A crash or a hang becomes a finding, and a new child runs the rest."""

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

from . import machine, simulation
from .environment import original_path
from .findings import DEVICES, START, Finding, with_remedy
from .machine import Machine, cpu_only
from .workaround import active

_MARK = "workbench-probe: "
TIMEOUT = 60.0
_TOO_RISKY = "under ZLUDA it is reported to reset the display driver, so only --full tries it"
_CHILD_CODE = (  # os._exit, because a broken driver can hang during a normal shutdown
    "import json, os, sys; order = json.loads(sys.stdin.readline()); sys.path[:] = order['path']; "
    "from workbench.compat.probe_runner import child_main; child_main(order); os._exit(0)"
)


@dataclass
class Outcome:
    machine: Machine = field(default_factory=cpu_only)
    versions: dict[str, str | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def _read_output(output: IO[bytes], messages: "queue.Queue[Any]", last_line: deque[str]) -> None:
    """Queue the child's messages. Of its other output only the last line is kept, as a kernel can print without end."""
    with output:
        for raw in iter(lambda: output.readline(1 << 16), b""):
            line = raw.decode(errors="replace").strip()
            if line.startswith(_MARK):
                messages.put(json.loads(line.removeprefix(_MARK)))
                last_line.clear()
            elif line:
                last_line.append(line[:300])
    messages.put(None)


def _describe_exit(status: int) -> str:
    """Describe a process's exit status in words.

    >>> _describe_exit(-11), _describe_exit(0xC0000005), _describe_exit(1)
    ('signal SIGSEGV', 'status 0xC0000005', 'status 1')
    """
    if -status in set(signal.Signals):
        return f"signal {signal.Signals(-status).name}"
    return f"status 0x{status:X}" if status > 255 else f"status {status}"


def _kill(child: "subprocess.Popen[bytes]") -> None:
    """Kill the child and any compiler that it started. The wait is limited, as it may be stuck in the driver."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        child.wait(5)


def _run_child(request: dict[str, Any], timeout: float, outcome: Outcome) -> bool:
    """Run one child, and add its findings to `outcome`. Return whether probes remain for another child."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-c", _CHILD_CODE]
    streams: dict[str, Any] = {"stdin": pipe, "stdout": pipe, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(command, env=os.environ | original_path, start_new_session=True, **streams)
    messages: queue.Queue[Any] = queue.Queue()
    last_line: deque[str] = deque(maxlen=1)
    step: Sequence[str] | None = ("", START)
    try:
        threading.Thread(target=_read_output, args=(child.stdout, messages, last_line), daemon=True).start()
        assert child.stdin is not None
        with contextlib.suppress(OSError), child.stdin:  # if it has died already, that is found below
            child.stdin.write(json.dumps(request).encode())
        while True:
            limit = timeout if step and step[0] else max(timeout, TIMEOUT)  # start-up gets at least TIMEOUT
            if (item := _next_message(messages, child, limit)) is None:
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
        what = f"no answer in {limit:g} s" if status is None else f"the process ended with {_describe_exit(status)}"
        detail = what + "".join(f", after: {line}" for line in last_line)
        outcome.findings.append(Finding(step[0], step[1], "timed out" if status is None else "crashed", detail))
    return step != ("", START)


def _next_message(
    messages: "queue.Queue[Any]", child: "subprocess.Popen[bytes]", limit: float
) -> dict[str, Any] | None:
    """Return the child's next message, or None if it has exited or the time is up.

    This polls, because Ctrl-C cannot interrupt a wait on Windows.
    """
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            if (item := messages.get(timeout=0.2)) is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(5)
            return item
    return None


def run_probes(
    probes: Sequence[str] | None = None, *, full: bool = False, timeout: float = TIMEOUT, restart: bool = True
) -> Outcome:
    """Run the probes, by default all, in a child that has this process's variables, workarounds and simulation.

    With `restart=False`, the first crash or hang ends the run.
    """
    outcome = Outcome()
    request = {"path": list(map(str, sys.path)), "workarounds": list(active), "simulate": bool(simulation.running)}
    request |= {"probes": probes, "full": full}
    while _run_child({**request, "done": [finding[:2] for finding in outcome.findings]}, timeout, outcome) and restart:
        pass
    outcome.findings = [with_remedy(finding, outcome.machine.platform, active) for finding in outcome.findings]
    return outcome


# The child announces each step first, so that its parent knows where a crash happened.


def _send(**message: object) -> None:
    os.write(1, f"\n{_MARK}{json.dumps(message)}\n".encode())


def _could_reset_driver(request: dict[str, Any]) -> bool:
    held = {"efficient_attention_off", "hold_switches"} <= set(request["workarounds"])
    return not (held or request["simulate"] or request["full"])


def child_main(request: dict[str, Any]) -> None:
    """Run the steps of `request` that no earlier child has finished. Exit early after a sticky CUDA error."""
    from . import probes
    from .profiles import apply_named

    done = {tuple(step) for step in request["done"]}
    if request["probes"] != []:  # else only the machine is wanted
        _send(versions=machine.versions("triton", "numba", "numpy", "whisper"))
    if ("", DEVICES) in done:
        found = cpu_only()
    else:
        _send(step=["", DEVICES])
        if request["simulate"]:
            simulation.simulate_zluda()
        found = machine.inspect()
        apply_named(request["workarounds"], found)
    _send(machine=found)
    names = request["probes"]
    if names is None:
        names = list(probes.PROBES) if request["full"] else probes.QUICK
    for device in reversed(found.devices):  # CPU first, so its findings survive a GPU hang
        for name in names:
            if (device, name) in done or (name in probes.CPU_ONLY and device != "cpu"):
                continue
            _send(step=[device, name])
            if name == "efficient attention" and "ZLUDA" in found.devices[device] and _could_reset_driver(request):
                _send(finding=Finding(device, name, "skipped", _TOO_RISKY, "Apply efficient_attention_off."))
                continue
            _send(finding=(finding := probes.run(name, device)))
            if finding.status == "failed" and not probes.usable(device):
                return
    _send(finished=True)
