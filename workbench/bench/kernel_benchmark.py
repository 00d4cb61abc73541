"""`KernelBenchmark`: checks any kernel against its reference, and only then times it."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import runtime
from ..kernels._common import cdiv
from .cards import CARDS, TritonKernel, find_card, inspect_kernel
from .check import Checker, Function
from .check.arguments import tensors_of
from .check.expected import Tolerance
from .check.result import Check
from .definitions import definitions
from .launches import Launches, explain
from .measurement import BOTH_PASSES, InputTiming, Measurement
from .report import machine_name
from .roofline import Flops, compute_floor, count_flops
from .sweep import Sweep, SweepRow, distinct
from .timing import Timing, measure, scaled

Amount = float | Callable[..., float] | None
_NUMBER = (int, float, np.integer, np.floating)
_lock = threading.RLock()  # a check patches Triton, and two timings at once would disturb each other


def _check_inputs(inputs: Any, reference: Function) -> dict[str, tuple[Any, ...]]:
    labelled = {str(label): args for label, args in inputs.items()} if isinstance(inputs, Mapping) else {"": inputs}
    labelled = {label: (args,) if isinstance(args, Tensor) else args for label, args in labelled.items()}
    for label, args in labelled.items() or [("", None)]:
        name = f"inputs[{label!r}]" if label else "inputs"
        if not isinstance(args, tuple | list) or not (tensors := tensors_of(tuple(args))):
            raise TypeError(f"{name} must be a tuple of arguments with a tensor in it, or a dict of labels and tuples")
        if any(t.is_meta or t.layout != torch.strided or nn.parameter.is_lazy(t) for t in tensors):
            raise TypeError(f"{name} must hold dense tensors with data, and not sparse, meta or lazy ones")
        try:
            with contextlib.suppress(ValueError):  # a built-in function has no signature
                inspect.signature(reference, follow_wrapped=False).bind(*args)
        except TypeError as error:
            hint = ". A dict of inputs holds labels and tuples, and not keywords" * bool(label)
            raise TypeError(f"{name} does not fit the reference's parameters: {error}{hint}") from None
    return {label: tuple(args) for label, args in labelled.items()}


def _check_configs(configs: Any) -> dict[str, list[Any]]:
    if not isinstance(configs, Mapping) or not all(isinstance(key, str) for key in configs):
        raise TypeError(f"configs must be a dict of names and values, like {{'BLOCK': [256, 1024]}}, got {configs!r}")
    space = {}
    for key, given in configs.items():
        values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        values = [value.item() if isinstance(value, np.generic | Tensor) else value for value in values]
        space[key] = distinct(values)
        if not values or key == "gradients":
            raise ValueError(f"configs[{key!r}] {'is a keyword of check()' if values else 'has no values'}")
    return space


def _default_config(fn: Function, configs: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Return the default config: for each key, the function's own default, or else the first value."""
    default = {key: values[0] for key, values in configs.items()}
    with contextlib.suppress(ValueError):  # an extension has no signature
        parameters = inspect.signature(fn).parameters
        if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            for key in configs.keys() - parameters.keys():
                raise TypeError(f"configs has the key {key!r}, and fn takes only {list(parameters)}")
        for key, each in parameters.items():
            if key in default and each.default is not each.empty:
                default[key] = each.default
    return default


def _is_lost(device: torch.device) -> bool:
    """Return whether the device has become unusable. After an illegal address, every CUDA call fails."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return True
    return False


def _copy_of(nbytes: float, device: torch.device) -> Function:
    """Return a function that moves `nbytes` in total, by copying a buffer of half that size."""
    source, target = (torch.ones(max(cdiv(int(nbytes), 8), 1), dtype=torch.float32, device=device) for _ in range(2))
    return lambda *args: target.copy_(source)


class KernelBenchmark:
    """Checks, times and sweeps `fn(*args, **config)` against `reference(*args)`, which is plain PyTorch.

    `inputs` is a tuple of arguments, or a dict of labels and such tuples; their tensors and modules are copied.
    `configs` lists the values of each keyword. `flops` and `nbytes` are numbers or functions of the arguments, and are
    counted if left out. `tolerance` is the absolute error to allow, in place of one derived from eager's. A Triton
    kernel launched on CPU tensors is interpreted, and compiled for `card`. `rate` is the sample rate for playing.

    >>> def delay(x):
    ...     return torch.nn.functional.pad(x, (1, -1))
    >>> KernelBenchmark(lambda x: x.roll(1, -1), delay, (torch.ones(2, 9),)).check().where
    'the first sample of every row'
    """

    def __init__(
        self, fn: Function, reference: Function, inputs: Any, configs: Mapping[str, Any] | None = None, *,
        flops: Amount = None, nbytes: Amount = None, tolerance: Tolerance = None, name: str | None = None,
        card: str = "H100", rate: float = 16000,
    ) -> None:  # fmt: skip
        for label, function in (("fn", fn), ("reference", reference)):
            runtime.check_function(label, function, "the arguments")
        for label, amount in (("flops", flops), ("nbytes", nbytes), ("tolerance", tolerance)):
            if not (amount is None or callable(amount) or (isinstance(amount, _NUMBER) and 0 <= amount < math.inf)):
                raise ValueError(f"{label} must be a number that is not negative, or a function, got {amount!r}")
        if not isinstance(rate, _NUMBER) or not 1000 <= rate <= 768_000:
            raise ValueError(f"rate must be in samples per second, from 1000 to 768000, got {rate!r}")
        self.fn, self.reference, self.card, self.rate = fn, reference, find_card(card), rate
        self.name = str(runtime.name_of(fn) if name is None else name)
        self.configs = _check_configs({} if configs is None else configs)
        self.default = _default_config(fn, self.configs)
        labelled = _check_inputs(inputs, reference)
        self._checkers = {label: Checker(reference, args, tolerance) for label, args in labelled.items()}
        self._flops, self._nbytes = flops, nbytes
        # These two are kept by an input's label, and by whether they cover the backward pass too.
        self._work: dict[tuple[str, bool], tuple[Flops, float]] = {}
        self._baseline_timings: dict[tuple[str, bool], dict[str, Timing]] = {}
        self._reference_code = definitions(reference=reference)

    def __repr__(self) -> str:
        return f"KernelBenchmark of {self.name}: {len(self._checkers)} inputs, configs {self.configs}"

    def check(self, *, gradients: bool = False, **config: Any) -> Check:
        """Check one config on every input. Keys that are left out have their default.

        With `gradients`, also check the gradients of the inputs that require grad, or of all inputs if none does,
        and those of a module's parameters.
        """
        return self._check(config, list(self._checkers), find_card(self.card), gradients)

    def time(self, *, gradients: bool = False, **config: Any) -> Measurement:
        """Check one config, and if it passes, time it on each input beside eager and the floor.

        With `gradients`, the gradients are checked too, and each time covers the forward and the backward pass.
        """
        self._baseline_timings.clear()
        return self._time(config, list(self._checkers), 0.25, gradients=gradients)

    def sweep(self, *, gradients: bool = False) -> Sweep:
        """Check every config, and time those that pass, as `time` does. An interrupt returns what has been measured."""
        from tqdm import tqdm

        sweep = self._new_sweep(labels := list(self._checkers))
        rows = self._sweep_rows(labels, gradients)
        with contextlib.suppress(KeyboardInterrupt):
            for row in tqdm(rows, "sweeping", sweep.total, leave=False, delay=2, unit="config"):
                sweep.rows.append(row)
        self._choose_best(sweep, labels, gradients)
        return sweep

    # Methods that the built-in benchmarks override

    def _baselines(self) -> dict[str, Function]:
        return {"eager": self.reference}

    def _measure(self, functions: Mapping[str, Function], label: str, seconds: float) -> dict[str, Timing]:
        checker = self._checkers[label]
        args = checker.timing_args()
        calls = {name: functools.partial(function, *args) for name, function in functions.items()}
        return measure(calls, checker.device, seconds=seconds, launches=False)

    def _floor(self, label: str) -> Function:
        """Return a function that does a plain copy, moving as many bytes as the kernel must."""
        return _copy_of(self._work_of(label)[1], self._checkers[label].device)

    def _count_work(self, checker: Checker) -> tuple[Flops, float]:
        """Return the FLOPs and the bytes of one call: as the user gave them, or else as counted on the reference."""
        flops, nbytes = (given(*checker.args) if callable(given) else given for given in (self._flops, self._nbytes))
        counted = count_flops(functools.partial(self.reference, *checker.timing_args()))
        if flops is not None:
            counted = Flops(0, flops, counted.matmul_type) if counted.matmul else Flops(flops)
        return counted, checker.nbytes() if nbytes is None else nbytes

    # Checking

    def _definitions(self) -> dict[str, str]:
        return definitions(**{"the function": self.fn, "the reference": self.reference})

    def _autotuners(self, label: str) -> dict[Any, list[Any]]:
        with _lock:
            return self._checkers[label].autotuners(functools.partial(self.fn, **self.default))

    def _check(self, config: dict[str, Any], labels: list[str], card: str | None, gradients: bool) -> Check:
        fn = functools.partial(self.fn, **(config := self.default | config))
        with _lock:
            if (code := definitions(reference=self.reference)) != self._reference_code:  # a helper was redefined
                self._reference_code, self._work, self._baseline_timings = code, {}, {}
                for checker in self._checkers.values():
                    checker.forget_results()
            found = {label: self._checkers[label].check(fn, label, card, gradients) for label in labels}
        return Check(self.name, config, found, self.rate)

    # Timing

    def _work_of(self, label: str, gradients: bool = False) -> tuple[Flops, float]:
        if (key := (label, gradients)) not in self._work:
            self._work[key] = self._work_of_both_passes(label) if gradients else self._count_work(self._checkers[label])
        return self._work[key]

    def _on_datasheet(self, label: str, gradients: bool, kernels: list[TritonKernel]) -> InputTiming:
        """Return what can be said of a kernel that was only interpreted: its place under the card's roofline."""
        (flops, nbytes), card = self._work_of(label, gradients), find_card(self.card)
        return InputTiming(card, flops.total, nbytes, CARDS[card].bandwidth, CARDS[card].flops, kernels)

    def _work_of_both_passes(self, label: str) -> tuple[Flops, float]:
        """Return the FLOPs and bytes of both passes. Those of the backward pass are counted on the reference."""
        (flops, nbytes), checker = self._work_of(label), self._checkers[label]
        forward, both = (
            count_flops(functools.partial(function, *checker.timing_args()))
            for function in (self.reference, checker.with_backward(self.reference))
        )
        backward = Flops(max(both.vector - forward.vector, 0), max(both.matmul - forward.matmul, 0), both.matmul_type)
        return flops.plus(backward), nbytes + checker.backward_nbytes()

    def _passes(self, functions: Mapping[str, Function], label: str, gradients: bool) -> dict[str, Function]:
        checker = self._checkers[label]
        return {name: checker.with_backward(each) if gradients else each for name, each in functions.items()}

    def _time(
        self, config: dict[str, Any], labels: list[str], seconds: float, *, with_default: bool = False,
        gradients: bool = False,
    ) -> Measurement:  # fmt: skip
        """Check one config, and time it on these inputs.

        The baselines and the floor are timed only once per input, as they are too slow to repeat at each slider move.
        """
        with _lock:
            check, inputs = self.check(gradients=gradients, **config), {}
            for label in labels if check.ok else ():
                if check.inputs[label].interpreted:
                    inputs[label] = self._on_datasheet(label, gradients, check.inputs[label].kernels)
                else:
                    inputs[label] = self._time_input(check, label, seconds, with_default, gradients)
        return Measurement(check, inputs, gradients)

    def _time_input(self, check: Check, label: str, seconds: float, with_default: bool, gradients: bool) -> InputTiming:
        (flops, nbytes), device = self._work_of(label, gradients), self._checkers[label].device
        fn, known = functools.partial(self.fn, **check.config), self._baseline_timings.get((label, gradients))
        functions = {} if known else self._baselines()
        if with_default and check.config != self.default:
            functions["the default"] = functools.partial(self.fn, **self.default)
        functions = self._passes(functions | {"kernel": fn}, label, gradients)
        if not known:
            functions["floor"] = _copy_of(nbytes, device) if gradients else self._floor(label)
        timings = (known or {}) | self._measure(functions, label, seconds)
        self._baseline_timings[label, gradients] = {name: timings[name] for name in (*self._baselines(), "floor")}
        copy, compute = timings["floor"]["median"], compute_floor(flops, device) if flops.total else 0
        timings["floor"] = scaled(timings.pop("floor"), max(compute / copy, 1))  # it goes last
        roofs = max(nbytes, 1) / copy, flops.total / compute if compute else math.inf
        result = InputTiming(machine_name(device), flops.total, nbytes, *roofs, [], timings)
        if check.inputs[label].kernels and device.type == "cuda":
            result.kernels = self._time_launches(functions["kernel"], self._checkers[label])
            result.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        return result

    def _time_launches(self, fn: Function, checker: Checker) -> list[TritonKernel]:
        """Return the Triton kernels of one call, each with its own time.

        A kernel with atomics is not timed: it may index by a counter that `fn` resets, so a replay could overrun.
        """
        with torch.no_grad(), (launches := Launches(find_card(self.card))).watch():
            fn(*checker.timing_args())
        launched = {str(key): launch for key, launch in launches.launched.items()}
        replays: Any = {
            key: each.replay for key, each in launched.items() if "tt.atomic" not in each.compiled.asm["ttir"]
        }
        timings = measure(replays, checker.device, seconds=0.02, launches=False)
        return [
            dataclasses.replace(inspect_kernel(*launch[:4]), seconds=timings[key]["median"] if key in timings else None)
            for key, launch in launched.items()
        ]

    # Sweeping

    def _grid(self) -> list[dict[str, Any]]:
        """Return every config, the default first, so that a sweep that is stopped has it to compare with."""
        grid = [dict(zip(self.configs, values, strict=True)) for values in itertools.product(*self.configs.values())]
        return [self.default, *(config for config in grid if config != self.default)]

    def _new_sweep(self, labels: list[str]) -> Sweep:
        machine = machine_name(self._checkers[labels[0]].device)
        return Sweep(self.name, ", ".join(labels), machine, len(self._grid()))

    def _total_times(
        self, configs: list[dict[str, Any]], labels: list[str], seconds: float, gradients: bool
    ) -> list[Timing]:
        """Return each config's time, summed over the inputs."""
        functions = {str(index): functools.partial(self.fn, **config) for index, config in enumerate(configs)}
        by_input: list[Any] = [
            self._measure(self._passes(functions, each, gradients), each, seconds) for each in labels
        ]
        totals: Any = [
            {key: sum(each[name][key] for each in by_input) for key in by_input[0][name]} for name in functions
        ]
        return [scaled(total, 1) for total in totals]

    def _sweep_row(self, config: dict[str, Any], labels: list[str], seconds: float, gradients: bool) -> SweepRow:
        check = self.check(gradients=gradients, **config)
        row = SweepRow(config, check.ok, check.reason)
        if kernels := [kernel for label in labels for kernel in check.inputs[label].kernels]:
            row.registers = max(kernel.registers for kernel in kernels)
            row.spilled_bytes = max(kernel.spilled_bytes for kernel in kernels)
            row.occupancy = min((k.occupancy for k in kernels if k.occupancy is not None), default=None)
        try:
            if row.ok and not check.interpreted:
                row.timing = self._total_times([config], labels, seconds, gradients)[0]
        except Exception as error:
            row.ok, row.reason = False, f"It fails while being timed: {explain(error)}."
        return row

    def _sweep_rows(self, labels: list[str], gradients: bool = False) -> Iterator[SweepRow]:
        device = self._checkers[labels[0]].device
        seconds = 0.03 if device.type == "cuda" else 0.15  # CPU timings are noisier
        for config in self._grid():
            try:
                with _lock:
                    row = self._sweep_row(config, labels, seconds, gradients)
            except RuntimeError as error:  # the check catches `fn`'s own errors, so this one is from the harness
                if not (isinstance(error, torch.OutOfMemoryError) or _is_lost(device)):
                    raise
                row = SweepRow(config, False, f"{explain(error)}.")
            if lost := not row.ok and _is_lost(device):
                row.reason += " This process cannot use the GPU again, so the sweep ends here."
            yield row
            if lost:
                return

    def _choose_best(self, sweep: Sweep, labels: list[str], gradients: bool = False) -> None:
        if any(row.ok and not row.timing for row in sweep.rows):
            sweep.machine = f"Triton's interpreter, compiled for the {find_card(self.card)}"
        with _lock:
            sweep._choose_best(self.default, lambda configs: self._total_times(configs, labels, 0.25, gradients))
        sweep.verdict += f" {BOTH_PASSES}" * (gradients and any(row.timing for row in sweep.rows))
