"""Checks a kernel against its reference. docs/your-kernel.md lists what is caught, and how."""

import contextlib
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import leaves_of, version_of
from ..cards import TritonKernel
from ..launches import Autotuning, CannotRun, Launches, explain, unique_bytes
from .arguments import copies, differentiated, has_modules, names_of, tensors_of
from .compare import compare, locate_differences
from .expected import Expected, InFloat64, Tolerance, is_inexact, widen
from .redzones import UNWRITTEN, PoisonedAllocations, Redzones, bits, identical
from .result import InputCheck

Function = Callable[..., Any]


def _outputs(result: Any) -> list[Tensor]:
    leaves = [leaf for leaf in leaves_of(result) if isinstance(leaf, Tensor | np.ndarray | np.number | int | float)]
    tensors = [leaf if isinstance(leaf, Tensor) else torch.as_tensor(leaf, device="cpu") for leaf in leaves]
    return [tensor.resolve_conj().resolve_neg() for tensor in tensors]


def _is_among(output: Tensor, tensors: list[Tensor]) -> bool:
    return any((output.data_ptr(), output.shape) == (tensor.data_ptr(), tensor.shape) for tensor in tensors)


def _random_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


@dataclass
class _Run:
    launches: Launches
    outputs: list[Tensor] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Checker:
    """Holds a copy of one tuple of arguments, and the reference's results for it."""

    def __init__(self, reference: Function, args: tuple[Any, ...], tolerance: Tolerance) -> None:
        self._reference, self._tolerance, self._names = reference, tolerance, names_of(reference, args)
        self.args = copies(args, lambda tensor: Redzones().copy(tensor, ""))
        tensors = tensors_of(args)
        self.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        self._differentiated = differentiated(args)
        self._written: list[int] = []  # the tensors that the reference modifies in place
        self._write_only: list[int] = []
        self._expected: dict[bool, list[Expected]] = {}

    def forget_results(self) -> None:
        self._expected.clear()

    def fresh_args(self) -> tuple[Any, ...]:
        return copies(self.args, lambda tensor: Redzones().copy(tensor, ""))

    def timing_args(self) -> tuple[Any, ...]:
        """Return arguments that a function may be given. It may keep something in a module, such as a packed weight."""
        return self.fresh_args() if self._written or has_modules(self.args) else self.args

    def input_bytes(self) -> int:
        return unique_bytes(tensors_of(self.args))

    def nbytes(self) -> int:
        """Return the bytes that a kernel must move: each input read once, and each output written once."""
        return self.input_bytes() + sum(each.shape.numel() * each.dtype.itemsize for each in self.expected(False))

    def backward_nbytes(self) -> int:
        """Return the bytes that a backward pass must move.

        It reads each output's gradient and writes each input's gradient. It also reads either the inputs or the tensors
        that autograd saves, whichever are smaller.
        """
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t := t.detach()) or t, lambda t: t):  # type: ignore[func-returns-value]
            self.with_backward(self._reference)(*self.timing_args())
        results = self.expected(True)[: -len(self._written) or None]
        gradients = sum(each.shape.numel() * each.dtype.itemsize for each in results if is_inexact(each.exact))
        return gradients + min(unique_bytes(saved), self.input_bytes())

    def with_backward(self, function: Function) -> Function:
        """Return a function that runs `function` and its backward pass, for timing.

        Its first call prepares the inputs.
        """
        prepared: dict[tuple[int, ...], tuple[Any, ...]] = {}

        def both_passes(*given: Any) -> Any:
            # The backward pass runs on this thread, as only this thread's launches are watched.
            with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                if (key := tuple(map(id, given))) not in prepared:
                    tensors = tensors_of(args := copies(given, lambda tensor: Redzones().copy(tensor, "")))
                    prepared[key] = given, args, [tensors[i].requires_grad_() for i in self._differentiated], []
                _, args, leaves, seeds = prepared[key]
                result = function(*args)
                ends = [result] if isinstance(result, Tensor) else [t for t in _outputs(result) if t.requires_grad]
                seeds += [] if seeds else map(torch.ones_like, ends)
                return torch.autograd.grad(ends, leaves, seeds, allow_unused=True)

        return both_passes

    def _call(self, function: Function, args: tuple[Any, ...], gradients: bool, strided: bool = False) -> list[Tensor]:
        """Call a function, and return its outputs followed by the arguments that it writes in place.

        With `gradients`, the outputs are followed by the inputs' gradients first. `strided` passes non-contiguous
        output gradients to the backward pass.
        """
        tensors = tensors_of(args)
        written = [tensors[index] for index in self._written]
        if not gradients:
            with torch.no_grad():
                return [output for output in _outputs(function(*args)) if not _is_among(output, written)] + written
        leaves = [tensors[index].requires_grad_() for index in self._differentiated]
        # The backward pass runs on this thread, as only this thread's launches are watched.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            outputs = _outputs(function(*args))
            if not (ends := [output for output in outputs if output.requires_grad]):
                raise CannotRun("the output has no gradient; a kernel needs a torch.autograd.Function for that")
            # The outputs' gradients are random multiples of 1/8, which every type holds exactly.
            random = torch.Generator().manual_seed(0)
            seeds = [(torch.randint(-16, 17, end.shape, generator=random, device="cpu") / 8).to(end) for end in ends]
            seeds = [torch.stack([seed, -seed], -1)[..., 0] for seed in seeds] if strided else seeds
            grads = torch.autograd.grad(ends, leaves, seeds, materialize_grads=True)
        return [each.detach() for each in (*outputs, *grads, *written)]

    def expected(self, gradients: bool) -> list[Expected]:
        if gradients not in self._expected:
            try:
                with torch.inference_mode(False), torch_internals.without_compilation():
                    self._expected[gradients] = self._run_reference(gradients)
            except Exception as error:
                files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
                hint = ". It launches a Triton kernel: are fn and reference swapped?"
                hint *= any("triton" in Path(file).parts for file in files)
                raise ValueError(f"the reference cannot be used: {explain(error)}{hint}") from error
        return self._expected[gradients]

    def _run_reference(self, gradients: bool) -> list[Expected]:
        self._written, tensors = [], tensors_of(args := self.fresh_args())
        versions, states = list(map(version_of, tensors)), _random_states(self.device)
        eager = self._call(self._reference, args, gradients)
        if not all(map(torch.equal, states, _random_states(self.device))):
            again = self._call(self._reference, self.fresh_args(), gradients)
            if not all(map(identical, eager, again)):
                raise CannotRun("its result is random. Call eval() on a module, and pass any noise as an input")
        self._written = [  # batch norm updates its statistics without a new version
            index
            for index, (tensor, original) in enumerate(zip(tensors, tensors_of(self.args), strict=True))
            if version_of(tensor) != versions[index] or not identical(tensor, original)
        ]
        eager = [each for each in eager if gradients or not _is_among(each, [tensors[i] for i in self._written])]
        more = [f"the gradient of {self._names[index]}" for index in self._differentiated] if gradients else []
        count = len(eager) - len(more)
        names = ["the output" if count == 1 else f"output {index}" for index in range(count)] + more
        names += [self._names[index] for index in self._written]
        if not (eager := [each.clone() for each in eager] + [tensors[index] for index in self._written]):
            raise CannotRun("it returns no tensor, and modifies none")
        self._write_only = [index for index in self._written if self._is_write_only(index, eager, gradients)]
        exact = eager
        if any(map(is_inexact, eager)):
            wide = copies(self.fresh_args(), widen)
            with InFloat64():
                exact = self._call(self._reference, wide, gradients)
        return [Expected(*each, self._tolerance) for each in zip(names, eager, exact, strict=True)]

    def _is_write_only(self, index: int, eager: list[Tensor], gradients: bool) -> bool:
        """Return whether the reference ignores this argument's old values, as with an `out` argument.

        Such an argument is poisoned before each run.
        """
        tensor = tensors_of(args := self.fresh_args())[index]
        if not is_inexact(tensor):  # it may hold indices
            return False
        bits(tensor).fill_(UNWRITTEN)
        return all(map(identical, self._call(self._reference, args, gradients), eager))

    def _runs(self, fn: Function, card: str | None, gradients: bool, autotuning: Autotuning | None) -> Iterator[_Run]:
        """Yield several runs of `fn`.

        The first has poisoned allocations and redzones; the rest run as they will be timed.

        Each run's outputs are poisoned before the next, which may reuse their memory.
        """
        redzones, originals = Redzones(), tensors_of(self.args)
        names = dict(zip(map(id, originals), self._names, strict=True))
        args = copies(self.args, lambda tensor: redzones.copy(tensor, names.get(id(tensor), "a module's tensor")))
        given = tensors_of(args)
        with contextlib.ExitStack() as restore:
            for number in range(5 if self.device.type == "cuda" else 3):
                run = _Run(Launches(card, autotuning, reverse=number == 0))
                for index in self._write_only:
                    bits(given[index]).fill_(UNWRITTEN)
                try:
                    with contextlib.ExitStack() as modes:
                        modes.enter_context(run.launches.watch())
                        if number == 0:
                            modes.enter_context(torch_internals.without_compilation())
                            modes.enter_context(torch_internals.nan_filled_allocations())
                            modes.enter_context(PoisonedAllocations(redzones))
                        outputs = self._call(fn, args, gradients)
                    torch.get_device_module(self.device).synchronize()
                except Exception as error:
                    outputs, run.problems = [], [explain(error)]
                run.outputs = [output.detach().clone() for output in outputs]
                run.problems += [fault.message for fault in run.launches.faults.values()]
                if not run.problems:  # after a CUDA error, no tensor can be read
                    run.problems += redzones.overruns() + self._overwritten(given, originals)
                for index in self._written:
                    given[index].detach().copy_(originals[index])
                inputs = {tensor.untyped_storage().data_ptr() for tensor in given}
                for index in range(len(outputs)):
                    if outputs[index].untyped_storage().data_ptr() not in inputs:
                        restore.callback(_poison(outputs[index], run.outputs[index]))
                del outputs
                yield run

    def _overwritten(self, given: list[Tensor], originals: list[Tensor]) -> list[str]:
        return [
            f"it overwrites its input {self._names[index]} in {locate_differences(tensor, original)}"
            for index, (tensor, original) in enumerate(zip(given, originals, strict=True))
            if index not in self._written and not identical(tensor, original)
        ]

    def check(self, fn: Function, label: str, card: str | None, gradients: bool) -> InputCheck:
        """Check `fn` against the reference.

        `triton.autotune` may choose any of its configs, so each is checked. Then a call with its trial runs is checked.
        With no `card`, an interpreted kernel is not compiled.
        """
        result = self._check(fn, label, card, gradients, latest := Autotuning())
        offered, checked, found = dict.fromkeys(latest.offered), set(latest.chosen), result
        while found.ok and (wanted := next((name for name in offered if name not in checked), None)):
            found = self._check(fn, label, card, gradients, latest := Autotuning(wanted))
            offered |= dict.fromkeys(latest.offered)
            checked |= {wanted, *latest.chosen}
            result = max(result, found, key=lambda each: each.error)
        if not offered:
            return result
        if not found.ok:
            chosen = " and ".join(dict.fromkeys(latest.chosen))
            found.problems.append(f"the autotuner may choose what was run here: {chosen}")
            return found
        if not (found := self._check(fn, label, card, gradients, Autotuning(trials=True))).ok:
            found.problems.append(
                "the configs are right, but not after the autotuner's trial runs. If a kernel adds to a tensor or "
                "updates it in place, name that in reset_to_zero or restore_value"
            )
            return found
        # On a GPU, the kernels to report are those that Triton itself chooses.
        return result if result.interpreted else self._check(fn, label, card, gradients, None)

    def _check(
        self, fn: Function, label: str, card: str | None, gradients: bool, autotuning: Autotuning | None
    ) -> InputCheck:
        expected, result, runs = self.expected(gradients), InputCheck(label), list[_Run]()
        each: Any = self._runs(fn, card, gradients, autotuning)
        with torch.inference_mode(False), contextlib.closing(each):
            for run in each:
                result.problems = result.problems or run.problems.copy()
                repeats = runs and all(map(identical, run.outputs, runs[-1].outputs))
                if (run.outputs or not run.problems) and not repeats:
                    compare(run.outputs, expected, result)
                    # Run 0 has torch.compile off and may round differently, so it counts only if it was interpreted.
                    if not result.problems and (len(runs) > 1 or (runs and run.launches.interpreted)):
                        result.problems += self._variation(runs[-1].outputs, run.outputs, expected)
                    elif result.problems and runs and not run.problems:
                        result.problems.append("an earlier run was right, so the result varies between runs")
                runs.append(run)
                # Go on after a stray store: the interpreter survives it, and the other program order may show damage.
                go_on = run.launches.faults and run.outputs and not result.where
                if (result.problems and not go_on) or (run.launches.interpreted and len(runs) == 2):
                    break
        result.interpreted, result.kernels = runs[-1].launches.interpreted, _kernels(runs[-1].launches)
        if gradients and result.ok and not self._takes_strided_gradients(fn, Launches(card, autotuning)):
            result.problems.append(
                "the gradients are wrong unless the output's is contiguous, which autograd's may not be"
            )
        if result.where and any(kernel.uses_tf32 for kernel in result.kernels):
            result.problems.append('it multiplies in TF32: give tl.dot input_precision="ieee", or pass tolerance=')
        return result

    def autotuners(self, fn: Function) -> dict[Any, list[Any]]:
        """Return the autotuners that one call of `fn` launches, each with its configs."""
        autotuning = Autotuning()
        with torch.inference_mode(False), Launches(None, autotuning).watch(), contextlib.suppress(Exception):
            self._call(fn, self.fresh_args(), False)  # if it fails, a check says so
        return autotuning.autotuners

    def _takes_strided_gradients(self, fn: Function, launches: Launches) -> bool:
        """Return whether the backward pass is right for a strided gradient, as after a sum or a transpose."""
        try:
            with torch.inference_mode(False), launches.watch():
                compare(self._call(fn, self.fresh_args(), True, True), self.expected(True), found := InputCheck(""))
        except Exception:
            return False
        return found.ok

    def measure_error(self, fn: Function) -> InputCheck:
        """Compare the values of one run and check nothing else, to find a baseline's error."""
        compare(self._call(fn, self.timing_args(), False), self.expected(False), result := InputCheck(""))
        return result

    def _variation(self, before: list[Tensor], after: list[Tensor], expected: list[Expected]) -> list[str]:
        advice = "If that is the rounding of atomic additions, pass tolerance="
        return [
            f"{each.name} varies between runs, in {locate_differences(a, b)}. {advice}"
            for a, b, each in zip(before, after, expected, strict=True)
            if self._tolerance is None and not identical(a, b)
        ]


def _kernels(launches: Launches) -> list[TritonKernel]:
    try:
        return launches.kernels()
    except Exception as error:  # a community build of Triton may lack the tool that reads a binary
        runtime.warn_once(f"registers and spills are left out: {runtime.describe(error)}")
        return []


def _poison(output: Tensor, values: Tensor) -> Callable[[], None]:
    """Poison an output. Return a function that puts `values` back, in case the user's function has kept that memory."""
    if not all(output.stride()):  # it is broadcast, so it cannot be written
        return lambda: None
    bits(output).data.fill_(UNWRITTEN)
    storage, layout = weakref.ref(output.untyped_storage()), (output.storage_offset(), output.shape, output.stride())

    def restore() -> None:
        if (kept := storage()) is not None:
            values.new_empty(0).set_(kept, *layout).copy_(values)

    return restore
