"""The kernels, and the dispatcher that they share.

Each operation has a folder with three versions: `reference.py` in plain PyTorch, `gpu.py` in Triton and `cpu.py` in
Numba. Its `__init__.py` checks the arguments, and hands them to a `Kernel`.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from .. import runtime
from ._common.torch_modes import fall_back_if, is_recorded, why_no_custom_kernel
from ._common.validation import Config, check_backend, check_config

Result = TypeVar("Result")


@functools.cache
def load_backend(package: str, backend: str) -> Any:
    """Import an operation's `gpu` or `cpu` module on first use, because Triton or Numba may not be installed."""
    try:
        return importlib.import_module({"triton": ".gpu", "numba": ".cpu"}[backend], package)
    except (ImportError, AttributeError) as error:
        raise runtime.BackendError(f"this {backend} cannot load our kernels ({runtime.describe(error)})") from error


def config_spaces() -> dict[str, Mapping[str, Sequence[int]]]:
    """Return the allowed values of each key of `config`, for each public kernel."""
    modules = {"snake": "snake.op", "alias_free_snake": "snake.op", "conv1d": "conv.op", "median_filter": "median"}
    modules |= {"dtw": "dtw", "linear": "linear"}
    return {name: importlib.import_module(f".{module}", __name__).CONFIG_SPACE for name, module in modules.items()}


class Kernel(Generic[Result]):
    """Chooses among the three versions of one operation, and falls back to PyTorch when a kernel cannot run.

    All versions take the same positional arguments, of which the first is the tensor that decides the back end. Keyword
    options, such as `config`, go to the Triton and Numba versions only.

    - `package` holds `gpu.py` and `cpu.py`, and `reference` is the PyTorch version.
    - `launch` names the function to call in `gpu.py` or `cpu.py`. If both need the same preparation, it is instead a
      function `(backend, *arguments, **options)` that prepares and launches.
    - `fits(backend, *arguments)` returns False for calls that by design run the reference, with no warning.
    - `config_space` lists the allowed values of each key of `config`, and `default_config` fills in absent keys.
    """

    def __init__(
        self,
        package: str,
        reference: Callable[..., Result],
        launch: str | Callable[..., Result] = "run",
        *,
        fits: Callable[..., bool] | None = None,
        config_space: Mapping[str, Sequence[int]] | None = None,
        default_config: Config | None = None,
    ) -> None:
        self.package, self.reference, self._launch, self._fits = package, reference, launch, fits
        self.config_space, self.default_config = config_space or {}, default_config or {}
        self._when_recorded = f"autograd or a compiler, for {reference.__name__}"

    def __call__(
        self, *arguments: Any, backend: str | None, config: Config | None, problem: str | None = None
    ) -> Result:
        """Run a public call, whose operands the caller has checked.

        Autograd and compilers cannot see a raw launch, so under them the reference runs, with a warning. The same
        happens if the caller passes a `problem`.
        """
        config = self.check(backend, config, stacklevel=5)
        if is_recorded([each for each in arguments if isinstance(each, Tensor)]):
            problem = self._when_recorded
        if problem := why_no_custom_kernel(arguments[0]) or problem:
            backend = fall_back_if(problem, backend)
        return self.run(backend, *arguments, config=config)

    def check(self, backend: str | None, config: Config | None, stacklevel: int = 4) -> Config:
        """Check a user's `backend` and `config`, and return the config with its defaults filled in."""
        check_backend(backend)
        if config is None:
            return self.default_config
        return {**self.default_config, **check_config(config, self.config_space, stacklevel)}

    def run(self, backend: str | None, *arguments: Any, **options: Any) -> Result:
        """Run on the named back end, or on the fastest that works. This skips all checks, and autograd."""
        if backend == "torch":
            return self.reference(*arguments)
        x = arguments[0]

        def attempt(chosen: str) -> Result:
            if chosen == "torch" or not x.numel() or (self._fits and not self._fits(chosen, *arguments)):
                return self.reference(*arguments)
            return self.launch(chosen, *arguments, **options)

        return runtime.run_on_backend(backend, x.device, x.dtype, attempt)

    def run_in_graph(self, backend: str, *arguments: Any) -> Result:
        """Run one step of a traced graph, on the back end that was selected for the whole graph.

        If only this kernel fails, the reference runs instead. If the whole back end fails, the error is raised.
        """
        try:
            return self.reference(*arguments) if backend == "torch" else self.launch(backend, *arguments)
        except runtime.KernelError as error:
            runtime.warn_kernel_fallback(error)
            return self.reference(*arguments)

    def launch(self, backend: str, *arguments: Any, **options: Any) -> Result:
        """Run the "triton" or the "numba" version, with no fallback."""
        if isinstance(self._launch, str):
            return getattr(self.module(backend), self._launch)(*arguments, **options)
        return self._launch(backend, *arguments, **options)

    def module(self, backend: str) -> Any:
        """Return the operation's `gpu` module for "triton", or its `cpu` module for "numba"."""
        return load_backend(self.package, backend)
