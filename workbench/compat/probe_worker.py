"""The child process that runs the probes. It announces each step first, so its parent knows where a crash happened."""

import json
import os
from typing import Any

from . import machine
from .findings import DEVICES, Finding
from .probe_runner import MARK
from .profiles import apply_named
from .simulation import simulate_zluda

_TOO_RISKY = "under ZLUDA it is reported to reset the display driver, so only --full tries it"


def _send(**message: object) -> None:
    os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


def _could_reset_driver(request: dict[str, Any]) -> bool:
    held = {"efficient_attention_off", "hold_switches"} <= set(request["workarounds"])
    return not (held or request["simulate"] or request["full"])


def main(request: dict[str, Any]) -> None:
    """Run the steps of `request` that no earlier child has finished. Exit early after a sticky CUDA error."""
    done = {tuple(step) for step in request["done"]}
    from . import probes

    if request["probes"] != []:  # else only the machine is wanted
        _send(versions=machine.versions("triton", "numba", "numpy", "whisper"))
    if ("", DEVICES) in done:
        found = machine.cpu_only()
    else:
        _send(step=["", DEVICES])
        if request["simulate"]:
            simulate_zluda()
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
