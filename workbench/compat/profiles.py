"""`apply`: chooses the workarounds for a platform, applies them, and reports what was done."""

import functools
import multiprocessing
import sys
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import spawn
from typing import Any

from ..patch import Patch
from . import environment, libraries, machine, operators, probe_runner, torch_flags
from .machine import Machine
from .workaround import ALL, GetMachine, NotNeeded, Workaround, acquire, active, lock, release, replace, workaround


def apply_named(names: Iterable[str], found: Machine | Sequence[Any]) -> None:
    """Apply, in a child process, the workarounds that are active in its parent."""
    _apply("the parent's", [ALL[name] for name in names], {}, lambda: Machine(*found), quiet=True)


@dataclass
class _ApplyOnUnpickle:
    """Applies the workarounds when a child process unpickles it. It carries sys.path, which the child still lacks."""

    found: Machine

    def __reduce__(self) -> tuple[Any, ...]:
        start = "import os, sys; sys.path[:] = path; os.environ.update(whole)"
        code = f"{start}; from {__name__} import apply_named; apply_named(*them)"
        names = {"path": sys.path, "whole": environment.original_path, "them": (list(active), tuple(self.found))}
        return exec, (code, names)


@workaround("A spawned process, such as a DataLoader's worker on Windows, inherits only the variables.", "this project")
def spawned_processes(patch: Patch, get_machine: GetMachine) -> None:
    """Add the workarounds to the data that a spawned child unpickles before it re-imports the main module."""
    real, payload = spawn.get_preparation_data, _ApplyOnUnpickle(get_machine())
    replace(patch, spawn, "get_preparation_data", lambda name: {**real(name), "workbench": payload})


# The order matters. Environment variables are set before torch is imported. ROCm is hidden after that import, as
# ZLUDA's libraries find the HIP SDK on PATH while torch loads them, but before torch's compiler is imported.
PROFILES = {
    "zluda": (
        environment.compiler_log,
        environment.real_nvrtc,
        environment.cublaslt_off,
        torch_flags.cudnn_off,
        torch_flags.flash_attention_off,
        torch_flags.efficient_attention_off,
        torch_flags.cudnn_attention_off,
        torch_flags.math_attention_on,
        torch_flags.hold_switches,
        operators.fft_on_cpu,
        operators.topk_on_cpu,
        torch_flags.script_fusion_off,
        torch_flags.bfloat16_off,
        operators.pinned_memory_off,
        environment.hide_rocm,
        torch_flags.compile_errors_off,
        torch_flags.ddp_optimiser_off,
        libraries.triton_architecture,
        libraries.hip_stream,
        libraries.triton_bus_width,
        libraries.onnx_on_cpu,
        spawned_processes,
    ),
    "rocm": (
        environment.miopen_fast_search,
        environment.experimental_attention,
        environment.gfx_override,
        torch_flags.cudnn_off,
        spawned_processes,
    ),
    "mps": (environment.mps_fallback,),
}
_PROBED = {"fft_on_cpu": ("FFT", "STFT"), "topk_on_cpu": ("top-k",)}  # costly, and needless on newer ZLUDA


def lines_by_reason(heading: str, reasons: Mapping[str, str]) -> list[str]:
    """Return a line for each distinct reason, which names the workarounds that have it."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return [f"{heading} {', '.join(names)}: {reason}" for reason, names in groups.items()]


def _wrapped(first: str, lines: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(118, initial_indent="  ", subsequent_indent="    ")
    return "\n".join([first, *map(wrapper.fill, lines)])


class ProfilePatch(Patch):
    """Records what `apply` did.

    `.late` lists workarounds that may have come too late, and `.lasting` those that outlast `undo`.
    """

    def __init__(self, profile: str | None, quiet: bool) -> None:
        super().__init__()
        self.profile, self._quiet = profile, quiet
        self.late: dict[str, str] = {}
        self.lasting: dict[str, str] = {}
        self._held: list[Workaround] = []

    def undo(self) -> None:
        held, self._held = self._held, []
        super().undo()
        for fix in held:
            if fix.name in active:
                self.lasting[fix.name] = "another patch still holds it"
            elif fix._read_time and fix._read_time.passed():
                self.lasting[fix.name] = f"it is read once, {fix._read_time.when}, and may last until a restart"
        if held and self.lasting and not self._quiet:
            print(_wrapped("workbench: undone, except", lines_by_reason("for", self.lasting)), file=sys.stderr)

    def __repr__(self) -> str:
        if self.profile is None:
            return f"Nothing to do: {self.skipped['']}"
        lines = [f"applied {', '.join(self.changed)}"] if self.changed else []
        lines += lines_by_reason("skipped", self.skipped) + lines_by_reason("TOO LATE?", self.late)
        return _wrapped(f"Profile {self.profile}: {len(self.changed)} applied, {len(self.skipped)} skipped", lines)


def _apply(
    profile: str, fixes: Iterable[Workaround], skip: Mapping[str, str], get_machine: GetMachine, quiet: bool
) -> ProfilePatch:
    patch = ProfilePatch(profile, quiet)
    try:
        with lock:
            for fix in fixes:
                new, late = fix.name not in active, fix._read_time is not None and fix._read_time.passed()
                try:
                    if fix.name in skip:
                        raise NotNeeded(skip[fix.name])
                    acquire(fix, get_machine)
                except NotNeeded as reason:
                    patch.skipped[fix.name] = str(reason)
                    continue
                except (AttributeError, ImportError) as error:
                    from .. import runtime

                    patch.skipped[fix.name] = f"a private API that it needs has changed ({runtime.describe(error)})"
                    runtime.warn_once(f"{fix.name} is left out: {patch.skipped[fix.name]}")
                    continue
                patch._undo_stack.callback(release, fix.name)
                patch._held.append(fix)
                if not new:
                    patch.skipped[fix.name] = "in force already"
                    continue
                patch.changed.append(fix.name)
                if late and fix._read_time:
                    when, evidence, _ = fix._read_time
                    patch.late[fix.name] = f"it is read once, {when}, and {evidence}. If so, restart and apply first"
    except BaseException:
        patch.undo()
        raise
    return patch


def _machine_getter(must_know: bool) -> GetMachine:
    """Return a function that finds out, once, what this machine is.

    Querying the GPU starts its runtime, after which environment variables have no effect. So the query may run in a
    child process.
    """
    torch = sys.modules.get("torch")  # look before a workaround imports it

    @functools.cache
    def get_machine() -> Machine:
        if torch and (machine.runtime_started() or torch.version.cuda or not torch.version.hip):
            return machine.inspect()
        outcome = probe_runner.run_probes((), restart=False)
        if outcome.findings and must_know:
            raise RuntimeError(f"PyTorch does not start here ({outcome.findings[0].detail}); try `workbench doctor`")
        return outcome.machine

    return get_machine


def _not_needed(found: Machine, skip: Mapping[str, str]) -> dict[str, str]:
    """Return the workarounds that `auto` leaves out of this machine's profile, each with the reason."""
    if found.platform == "rocm" and not (found.architecture or "").startswith(("gfx11", "gfx12")):
        return dict.fromkeys(["cudnn_off", "experimental_attention", "spawned_processes"], "for RDNA3 and later")
    if found.platform != "zluda":
        return {}
    not_needed = {"compiler_log": "it cures nothing"}
    if undecided := {name: probes for name, probes in _PROBED.items() if name not in skip and name not in active}:
        wanted = ["arithmetic", *(probe for each in undecided.values() for probe in each)]
        findings = probe_runner.run_probes(wanted, restart=False).findings
        on_cards = [finding for finding in findings if finding.device.startswith("cuda")]
        for finding in on_cards:
            if finding.probe == "arithmetic" and finding.status not in ("ok", "timed out"):  # ZLUDA may be compiling
                message = f"workbench: plain arithmetic on {finding.device}: {finding.status}. {finding.remedy}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        for name, probes in undecided.items():
            if {finding.status for finding in on_cards if finding.probe in probes} == {"ok"}:
                not_needed[name] = "a probe shows that it works here"
    return not_needed


def workarounds(profile: str) -> tuple[Workaround, ...]:
    """Return the workarounds of "zluda", "rocm" or "mps". Each has a `.name`, a `.reason` and a `.source`."""
    if not isinstance(profile, str) or profile not in PROFILES:
        raise ValueError(f"there is no profile {profile!r}; the profiles are {', '.join(PROFILES)}")
    return PROFILES[profile]


def apply(profile: str = "auto", *, skip: Iterable[str] = (), quiet: bool = False) -> ProfilePatch:
    """Apply the workarounds that this machine needs, or else all those of "zluda", "rocm" or "mps".

    Call it first, before torch is imported. `skip` names workarounds to leave out. A summary goes to stderr, unless
    `quiet`. The patch lists what was `.changed`, `.skipped` and too `.late`, and can `.undo()` it all.
    """
    fixes = () if profile == "auto" else workarounds(profile)
    left_out = dict.fromkeys([skip] if isinstance(skip, str) else skip, "left out as asked")
    if unknown := [name for name in left_out if name not in ALL]:
        raise ValueError(f"there is no workaround {unknown[0]!r} to skip; there are {', '.join(sorted(ALL))}")
    get_machine = _machine_getter(must_know=profile == "auto")
    if profile == "auto" and getattr(multiprocessing.current_process(), "_inheriting", False):
        patch, quiet = ProfilePatch(None, quiet), True  # a worker is running the main module's top level again
        patch.skipped[""] = "the parent process has done it"
    elif profile == "auto" and get_machine().platform not in PROFILES:
        patch = ProfilePatch(None, quiet)
        card = next(iter(get_machine().devices.values()))
        patch.skipped[""] = "PyTorch sees no GPU" if get_machine().platform == "cpu" else f"{card} runs CUDA itself"
    else:
        if profile == "auto":
            profile, left_out = get_machine().platform, _not_needed(get_machine(), left_out) | left_out
            fixes = workarounds(profile)
        patch = _apply(profile, fixes, left_out, get_machine, quiet)
    if not quiet:
        print(f"workbench: {patch}", file=sys.stderr)
    elif patch.late:
        late = "; ".join(lines_by_reason("too late for", patch.late))
        warnings.warn(f"workbench: {late}", RuntimeWarning, stacklevel=2)
    return patch
