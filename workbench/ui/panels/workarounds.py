"""Tick boxes over the ZLUDA workarounds, and the probes that they cure."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import ipywidgets as widgets

from ... import compat
from ...compat import probes
from ...compat.findings import KERNELS, PROBLEMS
from ...compat.profiles import lines_by_reason
from ..plots.compat import plot_probes
from ..views import as_html
from .base import Panel, View, button, row

_LINE = {"height": "21px", "margin": "0"}
# Each failure, with the workarounds that cure it, and what each does.
_SIMULATED = {
    "A matmul with a bias fails": {"cublaslt_off": "Do without cuBLASLt"},
    "A convolution fails": {"cudnn_off": "Do without cuDNN"},
    "The FFT and the STFT fail": {"fft_on_cpu": "Run them on the CPU"},
    "Top-k fails": {"topk_on_cpu": "Run it on the CPU"},
    "TorchScript crashes": {"script_fusion_off": "Run it unfused"},
    "Fused attention fails": {
        "flash_attention_off": "Turn off flash attention",
        "cudnn_attention_off": "Turn off cuDNN attention",
        "efficient_attention_off": "Turn off efficient attention",
        "math_attention_on": "Use plain matmuls for it",
        "hold_switches": "Stop programs from changing these back",
    },
}
_NOT_SIMULATED = {
    "torch.compile fails": {
        "compile_errors_off": "Run the code uncompiled",
        "ddp_optimiser_off": "Keep graphs whole under DDP",
    },
    "Triton cannot launch": {
        "triton_architecture": "Name the real architecture",
        "hip_stream": "Give it HIP's stream",
        "triton_bus_width": "Report a memory bus width",
    },
    "Other compilers fail": {"hide_rocm": "Hide ROCm from PyTorch", "real_nvrtc": "Point to NVIDIA's NVRTC"},
    "The first run seems to hang": {"compiler_log": "Log what ZLUDA compiles"},
    "A feature is not really there": {
        "bfloat16_off": "Report no bfloat16",
        "pinned_memory_off": "Do without pinned memory",
        "onnx_on_cpu": "Run ONNX Runtime on the CPU",
    },
    "Worker processes fail": {"spawned_processes": "Apply the workarounds there too"},
}


def _table(groups: Mapping[str, Mapping[str, str]], boxes: Mapping[str, Any]) -> Any:
    """Return a row for each failure, with the tick boxes that cure it."""
    cells = []
    for failure, cures in groups.items():
        heading = widgets.HTML(as_html([failure], "font-weight:bold;line-height:28px"), layout=_LINE)
        cells += [heading, row(boxes[name] for name in cures)]
    return widgets.GridBox(cells, layout={"grid_template_columns": "17em 1fr", "padding": "0 0 8px 0"})


class WorkaroundPanel(Panel):
    """Shows a tick box for each workaround, beside the failure that it cures.

    Each change applies the ticked workarounds to a simulated ZLUDA, runs the probes, and undoes it all.
    """

    def __init__(self, ticked: Iterable[str] = ()) -> None:
        self._fixes = {fix.name: fix for fix in compat.workarounds("zluda")}
        ticked = [ticked] if isinstance(ticked, str) else list(ticked)
        if unknown := [name for name in ticked if name not in self._fixes]:
            raise ValueError(f"there is no workaround {unknown[0]!r}; there are {', '.join(self._fixes)}")
        labels = {name: label for cures in (_SIMULATED | _NOT_SIMULATED).values() for name, label in cures.items()}
        style = {"indent": False, "layout": _LINE | {"width": "auto", "min_width": "28em"}}
        boxes = {
            name: widgets.Checkbox(name in ticked, description=f"{labels[name]} ({name})", **style)
            for name in self._fixes
        }
        self._last: str | None = None
        self._buttons = [
            button("Tick all", "Apply every workaround", lambda: self._set_all(True)),
            button("Tick none", "Apply no workaround", lambda: self._set_all(False)),
        ]
        title = f"{sum(map(len, _NOT_SIMULATED.values()))} more workarounds, for failures that are not simulated"
        more = widgets.Accordion([_table(_NOT_SIMULATED, boxes)], titles=[title])
        super().__init__(boxes)
        self.children: tuple[Any, ...] = (_table(_SIMULATED, boxes), row(self._buttons), self._result, more)

    def _set_all(self, value: bool) -> None:
        for box in self._controls.values():
            box.unobserve(self._refresh, "value")
            box.value = value
            box.observe(self._refresh, "value")
        self._refresh()

    def _refresh(self, change: Any = None) -> None:
        self._last = next((name for name, box in self._controls.items() if change and box is change["owner"]), None)
        super()._refresh()

    def _draw(self, **ticked: Any) -> View:
        names = [name for name in probes.QUICK if name not in ("Triton", *KERNELS, *probes.CPU_ONLY)]
        left_out = [name for name, on in ticked.items() if not on]
        with (
            compat.simulate_zluda(),
            warnings.catch_warnings(action="ignore"),
            compat.apply("zluda", skip=left_out, quiet=True) as patch,
        ):
            findings = [probes.run(name, "cuda:0") for name in names]
        failed = sum(finding.status in PROBLEMS for finding in findings)
        idle = {name: reason for name, reason in patch.skipped.items() if ticked[name]}
        count = f"Of the {sum(ticked.values())} ticked, {len(patch.changed)} applied." if idle else ""
        lines = [f"On the simulated ZLUDA, {failed} of {len(findings)} probes fail. {count}".strip()]
        if self._last:
            fix = self._fixes[self._last]
            lines.append(f"{fix.name}: {fix.reason} Source: {fix.source}.")
        lines += [f"{line}." for line in lines_by_reason("Skipped", idle)]
        return plot_probes(findings), lines
