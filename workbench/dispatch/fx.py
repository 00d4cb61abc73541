"""`dispatch_blas`. Dynamo captures the graph, and its guards capture again when the inputs or the module change."""

import copy
import types
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from .. import runtime
from .matching import rewrite
from .plan import Plan


class _Captured(Exception):
    """Stops a capture before anything runs."""


def _compiled(module: nn.Module, backend: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    # Dynamo keeps its graphs, and counts them, on the code. A copy keeps this module's apart from all others'.
    own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(own, backend=backend, fullgraph=True)


def _cause(error: Exception) -> str:
    """Dynamo's first line, and the line of the user's code that it had reached."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    frames = [frame for frame in getattr(error, "real_stack", None) or () if frame.filename != __file__]
    return lines[0] + "".join(f", at `{frame.line}` ({frame.filename}, line {frame.lineno})" for frame in frames[-1:])


def _plan(module: nn.Module, examples: tuple[Any, ...]) -> Plan:
    from torch._dynamo import config

    plans: list[Plan] = []

    def stop(graph: torch.fx.GraphModule, inputs: object) -> Any:
        plans.append(rewrite(graph))
        raise _Captured

    try:
        with config.patch(suppress_errors=False):  # or the module would just be run
            _compiled(module, stop)(*examples)
    except Exception as error:
        if not plans:
            raise ValueError(f"{type(module).__name__} cannot be captured as one graph: {_cause(error)}") from error
    return plans[0] if plans else Plan((), (), ())


class Dispatched(nn.Module):
    """Has the original's own parameters, buffers and children, under the same names."""

    def __init__(self, module: nn.Module, plan: Plan) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training")
        vars(self).update({name: vars(module)[name] for name in shared}, _original=module, plan=plan)
        self._call = _compiled(module, lambda graph, inputs: (rewrite(graph), graph.forward)[1])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo import exc

        try:
            return self._call(*args, **kwargs)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:  # raised before anything has run
            result = vars(self)["_original"](*args, **kwargs)  # an input that is simply wrong raises here
            runtime.say_once(f"{type(vars(self)['_original']).__name__} runs as it was for some calls: {_cause(error)}")
            return result

    def train(self, mode: bool = True) -> Self:
        self.training = vars(self)["_original"].train(mode).training
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle or a copy is the original module."""
        return copy.copy, (vars(self)["_original"],)


def dispatch_blas(module: nn.Module, *example_inputs: Any) -> Dispatched:
    """A module that computes the same, with each matrix product and what follows it in one call of `linear`.

    Its `.plan` gives each product's route for the examples, which are not run. Routes are chosen again on every call.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    module = vars(module)["_original"] if isinstance(module, Dispatched) else module
    return Dispatched(module, _plan(module, example_inputs))
