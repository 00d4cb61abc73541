"""`dispatch_blas`. Dynamo captures the graph, and recaptures it when the inputs or the module change."""

import copy
import itertools
import types
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from .. import runtime
from ..kernels._common.torch_internals import ModuleAlias, dynamo, uncompiled, warn_of_change
from .fx_rewrite import rewrite
from .plan import Plan


class _Captured(Exception):
    """Stops a capture before anything runs."""


_numbers = itertools.count()


def _caller(module: nn.Module) -> Callable[..., Any]:
    """Return a function that calls the module, and that Dynamo treats as distinct from every other."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    # Dynamo caches graphs per code object, and dynamic shapes per function name, so each module needs its own of both.
    code = call.__code__.replace(co_name=f"dispatched_{next(_numbers)}")
    return types.FunctionType(code, call.__globals__, closure=call.__closure__)


def _backend(graph: torch.fx.GraphModule, inputs: object) -> Callable[..., Any]:
    rewrite(graph)
    return graph.forward


def _dynamo_config() -> Any:
    """Return a context in which Dynamo notices hooks that are added later, and does not hide its failures."""
    return dynamo().config.patch(suppress_errors=False, skip_nnmodule_hook_guards=False, recompile_limit=32)


def _dynamo_has_changed() -> bool:
    """Return whether a private part of Dynamo that we use is gone, and warn if so."""
    try:
        _ = dynamo().run, dynamo().exc.FailOnRecompileLimitHit, dynamo().exc.TorchDynamoException
        with _dynamo_config():
            return False
    except (ImportError, AttributeError, KeyError) as error:
        warn_of_change("dispatch_blas leaves the module as it is", error)
        return True


def _cause(error: Exception) -> str:
    """Return the first line of Dynamo's error, and the line of the user's code that it had reached."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    frames = [frame for frame in getattr(error, "real_stack", None) or () if frame.filename != __file__]
    return lines[0] + "".join(f", at `{frame.line}` ({frame.filename}, line {frame.lineno})" for frame in frames[-1:])


def _plan(module: nn.Module, examples: tuple[Any, ...]) -> Plan:
    if _dynamo_has_changed():
        return Plan((), (), ())
    plans: list[Plan] = []

    def stop(graph: torch.fx.GraphModule, inputs: object) -> Any:
        plans.append(rewrite(graph))
        raise _Captured

    try:
        with _dynamo_config():
            torch.compile(_caller(module), backend=stop, fullgraph=True, dynamic=False)(*examples)
    except Exception as error:
        if not plans:
            raise ValueError(f"{type(module).__name__} cannot be captured as one graph: {_cause(error)}") from error
    return plans[0] if plans else Plan((), (), ())


class Dispatched(ModuleAlias):
    """Runs the rewritten graph of a module, whose parameters, buffers and children it shares."""

    plan: Plan

    def __init__(self, module: nn.Module, plan: Plan) -> None:
        super().__init__(module)
        vars(self)["plan"] = plan  # not setattr, which would clash with a child of that name
        self._disabled = _dynamo_has_changed()
        self._capture(dynamic=None)

    def _capture(self, dynamic: bool | None) -> None:
        self._dynamic, self._caller = dynamic, _caller(self._original)
        self._call = torch.compile(self._caller, backend=_backend, fullgraph=True, dynamic=dynamic)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        original = self._original
        if self._disabled or torch.compiler.is_compiling():  # an outer compiler chooses its own kernels
            return original(*args, **kwargs)
        exc = dynamo().exc
        try:
            with _dynamo_config():
                return self._call(*args, **kwargs)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:  # raised before anything has run
            too_many = isinstance(error, exc.FailOnRecompileLimitHit)
            result = original(*args, **kwargs)  # an input that is simply wrong raises here
            if self._dynamic is None and not too_many:
                self._capture(dynamic=False)  # code that cannot take a symbolic size gets a graph for each size
            else:
                self._call = dynamo().run(self._caller)  # keep the existing graphs, but capture no more
            cause = "it has been captured for too many kinds of input" if too_many else _cause(error)
            runtime.warn_once(f"{type(original).__name__} runs as it was for some calls: {cause}")
            return result

    def train(self, mode: bool = True) -> Self:
        self.training = self._original.train(mode).training
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle or copy the original module instead of this wrapper."""
        return copy.copy, (self._original,)


def dispatch_blas(module: nn.Module, *example_inputs: Any) -> Dispatched:
    """Return an equivalent module in which each matmul and its epilogue is one call of `linear`.

    Its `.plan` shows whether each matmul would go to our GEMV kernel or to BLAS for the example inputs, which are not
    run. Each real call makes that choice again.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    module = uncompiled(module)
    module = module._original if isinstance(module, Dispatched) else module
    return Dispatched(module, _plan(module, example_inputs))
