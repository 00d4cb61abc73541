"""The runner of `workbench bench`, and the steps that its cases share: build the baselines, check, time and record.

A suite is a table of rows, `(function, *arguments)`. The runner calls `function(options, *arguments)`, which returns a
`Comparison`, or yields several. It then prints each as a table, and adds it to the report.
"""

import datetime
import gc
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import runtime
from ..graph import inductor, replay
from . import report
from .report import Case, WrongResult, relative_error, type_name
from .timing import measure, run_in_subprocess, summary, wall_times

Call = Callable[[], object]
Row = tuple[Any, ...]
QUICK_SECONDS = 0.05


class CannotCompare(ValueError):
    """Raised when a benchmark cannot run, because a package is missing or the machine is in the wrong state."""


class Options(NamedTuple):
    """Holds the settings of one run."""

    device: torch.device
    seconds: float  # for timing each contender
    quick: bool = False
    sweep: bool = False
    nvidia: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


class Comparison:
    """Holds one case of a report, while it is being measured.

    `subject` is either the input, whose shape, dtype and back end the case records, or just the device. `fields` add to
    or replace the case's keys, which docs/benchmarks.md lists. Contenders appear in the order in which they were timed,
    which should be the stock code first and the floor last.
    """

    def __init__(self, name: str, subject: Tensor | torch.device, **fields: Any) -> None:
        self.name, self.fields, self._subject = name, fields, subject
        self.device = subject.device if isinstance(subject, Tensor) else subject
        self.timings: dict[str, Any] = {}  # for each contender, a Timing or a list of single calls' seconds
        self.errors: dict[str, float] = {}
        self.left_out: dict[str, str] = {}

    def build_peers(self, makers: Mapping[str, Callable[[], Any]], *args: Any) -> dict[str, Any]:
        """Build each rival implementation and call it on `args`. Return those that work; note why the others fail."""
        peers = {}
        for name, make in makers.items():
            try:
                peer = make()
                peer(*args)
                peers[name] = peer
            except Exception as error:  # a peer that fails must not stop the benchmark
                self.left_out[name] = runtime.describe(error)
        return peers

    def check(self, results: Mapping[str, Tensor], exact: Tensor, slack: float, exempt: Collection[str] = ()) -> None:
        """Record each result's error against `exact`, and raise WrongResult if one is too large."""
        self.errors |= checked_errors(self.name, results, exact, slack, exempt)

    def time(self, contenders: Mapping[str, Call], seconds: float) -> None:
        """Time each contender for about `seconds`, interleaved and after a warm-up."""
        self.timings |= measure(contenders, self.device, seconds=seconds)

    def time_calls(self, name: str, function: Call, calls: int = 1, *, warm_up: int = 0) -> None:
        """Time single calls, and add them to a contender's times. This is for slow or unrepeatable work."""
        self.timings.setdefault(name, []).extend(wall_times(function, self.device, warm_up + calls)[warm_up:])

    def record(self) -> Case:
        """Return the case, as a report holds it."""
        case: Case = {"name": self.name}
        if isinstance(x := self._subject, Tensor):
            backend = runtime.select_backend(None, x.device, x.dtype)
            case |= {"shape": list(x.shape), "dtype": type_name(x.dtype), "backend": backend}
        timed = {name: each for name, each in self.timings.items() if name not in self.left_out}
        case["timings"] = {name: summary(each) if isinstance(each, list) else each for name, each in timed.items()}
        if "work" not in self.fields:
            case |= {"errors": self.errors, "left_out": self.left_out}
        return case | self.fields


def checked_errors(
    name: str, results: Mapping[str, Tensor], exact: Tensor, slack: float, exempt: Collection[str] = ()
) -> dict[str, float]:
    """Return the relative error of each result against `exact`. The first result must be the stock code's.

    Raises WrongResult if a contender that is not `exempt` has an error over 1.5 times the first one plus `slack`.
    """
    errors = {key: relative_error(result, exact) for key, result in results.items()}
    allowed = 1.5 * next(iter(errors.values())) + slack
    if not all(error <= allowed for key, error in errors.items() if key not in exempt):
        exact_type = type_name(exact.dtype)
        raise WrongResult(f"{name} is further from {exact_type} than the stock code is, so it was not timed: {errors}")
    return errors


def warm_up_fully(device: torch.device, *calls: Call) -> None:
    """Call accelerated models until, on a GPU, their graphs are captured and their fusion groups are compiled."""
    for count in (replay.FUSED_AT + 3, 2) if device.type == "cuda" else ():
        for call in calls * count:
            call()
        inductor.wait()


def single_time(options: Options, name: str, work: str, times: list[float]) -> Comparison:
    """Return a case that has one contender, ours. `work` says what was timed."""
    comparison = Comparison(name, options.device, work=work)
    comparison.timings["workbench"] = times
    return comparison


def first_calls(function: Callable[..., float], *arguments: object, count: int = 1) -> list[float]:
    """Return what `function` measures in each of `count` new processes. Only the first has empty compile caches."""
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TRITON_CACHE_DIR": empty, "NUMBA_CACHE_DIR": empty}
        return [run_in_subprocess(function, *arguments, **caches) for _ in range(count)]


@dataclass(frozen=True)
class Suite:
    """Holds the rows of one benchmark: for `--quick` on any device, for a CPU, and for a GPU."""

    quick: Sequence[Row]
    cpu: Sequence[Row]
    cuda: Sequence[Row]
    seconds: Mapping[str, float] = field(default_factory=lambda: {"cpu": 1, "cuda": 1})  # for each contender
    error_heading: str = "error"  # the heading of the error column, for cases that run on whole recordings

    def cases(self, device: torch.device, *, quick: bool = False, **flags: bool) -> Iterator[Case]:
        """Measure and yield the cases one at a time. A row whose package is missing is left out, with a warning."""
        options = Options(device, QUICK_SECONDS if quick else self.seconds[device.type], quick, **flags)
        rows, missing = self.quick if quick else self.cuda if options.on_gpu else self.cpu, []
        for function, *arguments in rows:
            try:
                yield from _recorded(function(options, *arguments))
            except ImportError as error:
                if (error.name or "").startswith("workbench"):
                    raise
                missing.append(str(error))
                runtime.warn_once(f"{arguments[0] if arguments else 'a case'} is left out: {error}")
            if options.on_gpu:
                gc.collect()  # a row's models may have reference cycles, and the next row needs their memory
        if len(missing) == len(rows):
            raise CannotCompare(f"every case needs a package that is missing: {'; '.join(dict.fromkeys(missing))}")


def _recorded(found: Comparison | Iterator[Comparison]) -> Iterator[Case]:
    return map(Comparison.record, [found] if isinstance(found, Comparison) else found)


def run(name: str, suite: Suite, device: torch.device, path: Path, **flags: bool) -> None:
    """Run a suite, and print each case. The report at `path` is saved after each, so a failure or a kill loses none."""
    machine, cases = report.machine(device), list[Case]()
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items() if version)
    print(f"{machine['card'] or machine['processor']}, {machine['threads']} threads; {versions}", flush=True)
    head = {"benchmark": name, "date": datetime.date.today().isoformat(), "machine": machine}
    try:
        for case in suite.cases(device, **flags):
            cases.append(case)
            report.save({**head, "cases": cases}, path)
            print("\n" + report.table(case, suite.error_heading), flush=True)
    finally:
        if cases:
            print(f"\nWrote {len(cases)} cases to {path}")
