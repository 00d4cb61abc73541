"""A codec exported to ONNX, and the two runtimes that load such a file: ONNX Runtime and OpenVINO.

Neither runtime is among our dependencies, and nor are onnx and onnxscript, which the export needs.
"""

import contextlib
import functools
import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.ops import NOISE
from ..kernels._common.torch_internals import map_tensors, tensors_in
from .codecs import Codec, Inputs

Peer = Callable[[Inputs], Tensor]
Session = tuple[Callable[[dict[str, Any]], Any], list[str]]  # runs a file on named arrays; the names that it reads
PACKAGES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}


class _Noise(torch.overrides.TorchFunctionMode):
    """Records how to repeat each random draw. If `given` tensors, it returns those in place of the draws."""

    def __init__(self, given: list[Tensor] | None = None) -> None:
        super().__init__()
        self.given, self.draws = given, list[Callable[[], Tensor]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **kwargs or {})
        if func.__name__ in NOISE:
            if self.given is not None:
                return self.given.pop(0)
            self.draws.append(call)
        return call()


class _Flat(nn.Module):
    """Calls a codec on a flat list of tensors: its inputs, and then its noise."""

    def __init__(self, codec: Codec, example: Inputs) -> None:
        super().__init__()
        self.model, self.run, self.example = codec.copy(), codec.run, example
        for part in list(self.model.modules()):  # or the graph might compute the weights in every call
            with contextlib.suppress(ValueError):
                nn.utils.remove_weight_norm(part)

    def forward(self, *tensors: Tensor) -> Tensor:
        remaining = list(tensors)
        inputs = map_tensors(lambda _: remaining.pop(0), self.example)
        with _Noise(remaining):
            return self.run(self.model, inputs)


def _import_without_telemetry(name: str) -> ModuleType:
    """Import a runtime. By default, each reports its use to its maker."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(name)


def _onnx_runtime(package: ModuleType, path: str, dtype: torch.dtype) -> Session:
    options = package.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
    session = package.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None), [each.name for each in session.get_inputs()]


def _openvino(package: ModuleType, path: str, dtype: torch.dtype) -> Session:
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings["INFERENCE_PRECISION_HINT"] = "f32" if dtype == torch.float32 else "bf16"  # it converts the file itself
    model = package.Core().compile_model(path, "CPU", settings)
    return model, [next(name for name in each.names if name.startswith("operand_")) for each in model.inputs]


class Exported:
    """Exports a float32 codec into `folder`, when a runtime first needs it. The shapes are fixed to the example's.

    The model's noise is an input of the file, and PyTorch draws it. So a seed gives every contender the same noise.
    """

    def __init__(self, codec: Codec, example: Inputs, folder: Path) -> None:
        self._codec, self._example, self._folder = codec, example, folder
        with _Noise() as noise:
            codec.run(codec.model, example)
        self._draws = noise.draws

    def _operands(self, inputs: Inputs) -> dict[str, Tensor]:
        tensors = [*tensors_in(inputs), *(draw() for draw in self._draws)]
        return {f"operand_{i}": x.float() if x.is_floating_point() else x for i, x in enumerate(tensors)}

    def _file(self, dynamo: bool) -> str:
        if not (path := self._folder / ("dynamo.onnx" if dynamo else "torchscript.onnx")).exists():
            model, operands = _Flat(self._codec, self._example).eval(), self._operands(self._example)
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
                arguments, names = tuple(operands.values()), list(operands)
                torch.onnx.export(model, arguments, str(path), input_names=names, dynamo=dynamo, verbose=False)
        return str(path)

    def _checked(self, session: Session) -> Peer:
        def call(inputs: Inputs) -> Tensor:
            (run, names), operands = session, self._operands(inputs)
            return torch.from_numpy(run({name: operands[name].contiguous().numpy() for name in names})[0])

        call(self._example)  # a faulty export may load, and fail only when it runs
        return call

    def peer(self, name: str, dtype: torch.dtype) -> Peer:
        """Return the model in one of `PACKAGES`, on as many threads as PyTorch has.

        It runs the Dynamo exporter's file, or else the TorchScript exporter's. If neither works, the first error is raised.
        """
        package = _import_without_telemetry(PACKAGES[name])
        is_openvino = name == "OpenVINO"
        if dtype == torch.bfloat16 and not (
            is_openvino and "BF16" in package.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        ):
            raise NotImplementedError("it has no bfloat16 convolution for this CPU")
        load = _openvino if is_openvino else _onnx_runtime
        try:
            return self._checked(load(package, self._file(dynamo=True), dtype))
        except Exception as error:
            with contextlib.suppress(Exception):
                return self._checked(load(package, self._file(dynamo=False), dtype))
            raise error.__cause__ or error from None
