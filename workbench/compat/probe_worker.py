"""The process in which probes run. It announces each step first, so that its parent knows where it died."""

import json
import os
from typing import Any

from . import machine
from .findings import DEVICES, Finding
from .probe_runner import MARK
from .profiles import apply_named
from .simulation import simulate_zluda

_TOO_RISKY = "under ZLUDA it is reported to reset the display driver, so only --full tries it"


def _tell(**news: object) -> None:
    os.write(1, f"\n{MARK}{json.dumps(news)}\n".encode())


def _unguarded(order: dict[str, Any]) -> bool:
    held = {"efficient_attention_off", "hold_switches"} <= set(order["workarounds"])
    return not (held or order["simulate"] or order["full"])


def main(order: dict[str, Any]) -> None:
    """Do the steps of `order` that an earlier child has not, and stop early if the device is spoilt."""
    done = {tuple(step) for step in order["done"]}
    from . import probes

    if order["probes"] != []:  # else only the machine is wanted
        _tell(versions=machine.versions("triton", "numba", "numpy", "whisper"))
    if ("", DEVICES) in done:
        found = machine.cpu_only()
    else:
        _tell(step=["", DEVICES])
        if order["simulate"]:
            simulate_zluda()
        found = machine.inspect()
        apply_named(order["workarounds"], found)
    _tell(machine=found)
    names = order["probes"]
    if names is None:
        names = list(probes.PROBES) if order["full"] else probes.QUICK
    for device in reversed(found.devices):  # the CPU's findings are safe before a GPU can hang
        for name in names:
            if (device, name) in done or (name in probes.CPU_ONLY and device != "cpu"):
                continue
            _tell(step=[device, name])
            if name == "efficient attention" and "ZLUDA" in found.devices[device] and _unguarded(order):
                _tell(finding=Finding(device, name, "skipped", _TOO_RISKY, "Apply efficient_attention_off."))
                continue
            _tell(finding=(finding := probes.run(name, device)))
            if finding.status == "failed" and not probes.usable(device):
                return
    _tell(finished=True)
