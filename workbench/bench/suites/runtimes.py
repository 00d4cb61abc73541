"""`workbench bench runtimes`: vocoders and codecs on a CPU, accelerated, against ONNX Runtime and OpenVINO."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ...compat.machine import versions
from ...graph.generators import PrivateDraws
from ...kernels._common.torch_internals import tensors_in
from ...models import accelerate
from .. import codecs
from ..exported import PACKAGES, Exported
from ..report import relative_error
from ..runner import CannotCompare, Comparison, Options, Suite
from .codecs import _FLOAT32_ONLY, errors_against_float64, inputs_for

_MAX_PEER_ERROR = 0.5  # a wrong export has about 1. Kokoro's has 0.2: it reads phases, which jump by 2π with rounding


@torch.no_grad()
def _against_runtimes(options: Options, name: str, seconds: float) -> Iterator[Comparison]:
    """Yield a case in float32, and one in bfloat16 if the model runs in it.

    Eager and ours are checked against float64. The runtimes need not meet our bound, so their errors are only recorded,
    and are measured against eager float32.
    """
    if options.on_gpu:
        raise CannotCompare("the runtimes benchmark is for a CPU: pass --device cpu")
    stock = codecs.build(name, small=options.quick)
    frames = stock.frames(seconds)
    example = inputs_for(stock, frames, options.device, torch.float32)
    with PrivateDraws():
        expected = stock.run(stock.model, example)
    found = versions(*PACKAGES.values())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a runtime may still have its file open
        exported = Exported(stock, example, Path(folder))
        for dtype in (torch.float32,) if name in _FLOAT32_ONLY else (torch.float32, torch.bfloat16):
            codec = codecs.build(name, small=options.quick)  # not a copy, as Mimi has cached its codebooks in float32
            codec.model.to(dtype)
            inputs = inputs_for(codec, frames, options.device, dtype)
            accelerate(model := codec.copy())
            eager, ours = (functools.partial(codec.run, each) for each in (codec.model, model))
            comparison = Comparison(
                f"{name}, {seconds} s", next(model.parameters()), shape=list(tensors_in(inputs)[0].shape),
                versions={package: found[package] for package in PACKAGES.values()},
            )  # fmt: skip
            comparison.errors = errors_against_float64(codec, {"eager": eager, "workbench": ours}, inputs)
            contenders = {"eager": functools.partial(eager, inputs)}
            makers = {peer: functools.partial(exported.peer, peer, dtype) for peer in PACKAGES}
            for peer, run in comparison.build_peers(makers, example).items():
                with PrivateDraws():
                    comparison.errors[peer] = error = relative_error(run(example), expected)
                if error <= _MAX_PEER_ERROR:
                    contenders[peer] = functools.partial(run, example)
                else:
                    comparison.left_out[peer] = f"its result is wrong, with a relative error of {error}"
            comparison.time(contenders | {"workbench": functools.partial(ours, inputs)}, options.seconds)
            yield comparison


_ROWS = [(_against_runtimes, name, 3) for name in codecs.BUILDERS]
SUITE = Suite(quick=[(_against_runtimes, "HiFi-GAN", 0.35)], cpu=_ROWS, cuda=_ROWS)
