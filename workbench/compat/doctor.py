"""`diagnose` and its report, for a terminal, a notebook or a bug report; and `settings`."""

import contextlib
import getpass
import html
import json
import math
import os
import platform
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass

from . import probe_runner, simulation
from .environment import ROCM_VARIABLES, split_path
from .findings import KERNELS, PROBLEMS, Finding
from .machine import TITLES
from .operators import FFT
from .workaround import active, torch_internals

FORMAT, VERSION = "workbench-doctor", 1


def redact(text: str) -> str:
    """Mask the user's name and home folder, and the value of any variable that is named like a secret."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search("TOKEN|SECRET|PASS|KEY|CREDENTIAL", name.upper()):
            text = text.replace(value, "<secret>")
    if len(home := os.path.expanduser("~")) > 3:
        text = re.sub(rf"{re.escape(home)}(?!\w)", "~", text, flags=re.IGNORECASE)
    text = re.sub(r"(?i)([/\\](?:home|users)[/\\]+)[^/\\'\"]+", r"\1<user>", text)
    text = re.sub(r"(?<=://)[^/@\s]+@", "<secret>@", text)
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        text = re.sub(rf"(?i)(?<![a-z0-9<]){re.escape(getpass.getuser())}(?![a-z0-9])", "<user>", text)
    return text


def _rows(findings: Iterable[Finding]) -> Iterator[tuple[Finding, str, str, str]]:
    """Yield each finding with its label, detail and remedy. A repeated remedy refers to its first row."""
    said: dict[tuple[str, str], str] = {}
    for finding in findings:
        label, detail, remedy = finding.probe, finding.detail, finding.remedy
        label = f"wb.{label}" if label in KERNELS else label
        if remedy and (first := said.setdefault((detail, remedy), label)) != label:
            detail, remedy = f"as for {first}", ""
        yield finding, label, f"{finding.backend}: {detail}" if finding.backend else detail, remedy


def _html_table(findings: Iterable[Finding]) -> str:
    cell = '<td style="text-align:left;vertical-align:top;padding:1px 8px;{}">{}</td>'.format
    rows = []
    for finding, label, remark, remedy in _rows(findings):
        status = cell(f"white-space:nowrap;color:white;background:{finding.colour}", finding.status)
        advice = f"<br><b>{html.escape(remedy)}</b>" if remedy else ""
        rows.append(cell("white-space:nowrap", html.escape(label)) + status + cell("", html.escape(remark) + advice))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore" style="margin-left:0;line-height:1.5">{body}</table>'


def _text_table(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding, label, remark, remedy in _rows(findings):
        status = finding.status.upper() if finding.status in PROBLEMS else finding.status
        first = f"  {label:<21}{status:<11}"
        rest = " " * len(first)
        lines += textwrap.wrap(remark, 118, initial_indent=first, subsequent_indent=rest) or [first.rstrip()]
        lines += textwrap.wrap(remedy, 118, initial_indent=f"{rest}-> ", subsequent_indent=f"{rest}   ")
    return lines


@dataclass(frozen=True, repr=False)
class Report:
    """Holds what `diagnose` found. It prints as a table, and docs/compat.md describes its fields."""

    platform: str
    simulated: bool
    system: str
    devices: dict[str, str]
    versions: dict[str, str | None]
    variables: dict[str, str]
    workarounds: list[str]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not any(finding.status in PROBLEMS for finding in self.findings)

    def to_json(self) -> str:
        findings = [finding._asdict() for finding in self.findings]
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self), "findings": findings}, indent=1)

    def _head(self) -> list[str]:
        lines = [f"Platform: {TITLES[self.platform]}{' (simulated)' if self.simulated else ''}, on {self.system}"]
        lists = {
            "Versions": [f"{name} {version}" for name, version in self.versions.items() if version],
            "Not installed": [name for name, v in self.versions.items() if not v and name not in ("cuda", "hip")],
            "Variables": [f"{name}={value}" for name, value in self.variables.items()],
            "Workarounds": self.workarounds,
        }
        lines += [f"{heading}: {', '.join(items)}" for heading, items in lists.items() if items]
        if self.platform == "cpu" and (self.versions.get("cuda") or self.versions.get("hip")):
            lines.append("This torch is built for a GPU and sees none. For ZLUDA, start Python through its launcher.")
        return lines

    def _sections(self) -> list[tuple[str, Sequence[Finding]]]:
        titles = {"": "Starting", **{device: f"{device}: {name}" for device, name in self.devices.items()}}
        sections = [(title, [f for f in self.findings if f.device == device]) for device, title in titles.items()]
        return [section for section in sections if section[1]]

    def _verdict(self) -> str:
        count = sum(finding.status in PROBLEMS for finding in self.findings)
        return f"{count} of {len(self.findings)} probes found a problem." if count else "No probe found a problem."

    def __repr__(self) -> str:
        lines = [textwrap.fill(line, 118, subsequent_indent="  ") for line in self._head()]
        for title, findings in self._sections():
            lines += ["", title, *_text_table(findings)]
        return "\n".join([*lines, "", self._verdict()])

    def _repr_html_(self) -> str:
        head = "<br>".join(map(html.escape, self._head()))
        body = "".join(f"<h4>{html.escape(title)}</h4>{_html_table(found)}" for title, found in self._sections())
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{head}</p>{body}<p><b>{self._verdict()}</b></p></div>'


def diagnose(*, full: bool = False, timeout: float = probe_runner.TIMEOUT) -> Report:
    """Identify this machine, and test on each device the operations that audio models need.

    The probes run in a child process that has this one's variables and workarounds. Each may take `timeout` seconds.
    `full` adds `torch.compile`.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
    outcome = probe_runner.run_probes(full=full, timeout=timeout)
    return Report(
        platform=outcome.machine.platform,
        simulated=bool(simulation.running),
        system=f"{platform.system()} {platform.machine()}",
        devices=outcome.machine.devices,
        versions=outcome.versions,
        variables={name: redact(os.environ[name]) for name in VARIABLES if name in os.environ},
        workarounds=list(active),
        findings=[finding._replace(detail=redact(finding.detail)) for finding in outcome.findings],
    )


# The only variables that a report includes.
VARIABLES = (
    *ROCM_VARIABLES, "HIP_PATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
    "DISABLE_ADDMM_CUDA_LT", "ZLUDA_COMGR_LOG_LEVEL", "ZLUDA_NVRTC_LIB", "ZLUDA_CC", "ZLUDA_SM",
    "MIOPEN_FIND_MODE", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "HSA_OVERRIDE_GFX_VERSION",
    "PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_JIT", "TRITON_OVERRIDE_ARCH", "TRITON_INTERPRET",
)  # fmt: skip


def _or_none(read: Callable[..., object], *arguments: str) -> object:
    try:
        return read(*arguments)
    except AttributeError:
        return None


def settings() -> dict[str, object]:
    """Return each variable and flag that a workaround can change. A value is None if unset, or gone from this torch."""
    import torch

    cuda, internals = torch.backends.cuda, torch_internals()
    flag, config = internals.get_flag, internals.dynamo().config
    found: dict[str, object] = {name: os.environ.get(name) for name in VARIABLES}
    found["ROCm's folders on PATH"] = sum(in_rocm for _, in_rocm in split_path(os.environ))
    found |= {
        "cuDNN": torch.backends.cudnn.enabled,
        "flash attention": cuda.flash_sdp_enabled(),
        "memory-efficient attention": cuda.mem_efficient_sdp_enabled(),
        "cuDNN attention": cuda.cudnn_sdp_enabled(),
        "math attention": cuda.math_sdp_enabled(),
        "order of attention kernels": _or_none(lambda: tuple(flag("attention_priority"))),
        "switches are held": _or_none(
            lambda: hasattr(getattr(*internals.flag_setters("flash_attention")[0]), "__wrapped__")
        ),
        "TorchScript fuses on a GPU": _or_none(lambda: flag("script_fuser") and flag("script_fuser_on_gpu")),
        "Dynamo suppresses errors": _or_none(lambda: config.suppress_errors),
        "Dynamo optimises DDP": _or_none(lambda: config.optimize_ddp),
        "memory can be pinned": "pin_memory" not in vars(torch.Tensor),
    }
    for name in (*FFT, "topk"):
        found[f"CUDA kernels for {name}"] = _or_none(internals.count_cuda_kernels, name)
    return found
