"""The TF32 pass: moves the rounding to TF32 from a convolution's loop to the kernel that produces its input.

The result is the same. But each value is rounded once and not once for every tap, and the tensor cores can read it
straight from shared memory, which makes the convolution a fifth faster.
"""

import torch

from ... import runtime
from .. import ops
from ..ir import Graph, Node, example, meta, nodes_in
from ..tracing.functions import LINEAR
from .layout import producer_of


def _only_multiplies(user: Node, value: Node) -> bool:
    """Return whether the user is a TF32 product that reads the value as its input and as nothing else."""
    is_dense = user.target is ops.convolve and user.args[2].geometry.groups == 1
    is_tf32 = meta(user).operation != LINEAR or runtime.matmuls_allow_tf32()  # matmuls have a flag of their own
    return is_dense and is_tf32 and value not in nodes_in(user.args[1:])


def round_in_producers(graph: Graph) -> None:
    """Change a fused graph in place."""
    for node in graph.calls:
        producer = producer_of(node)
        is_main_result = example(node) is not None and (producer is node or node.args[1] == 0)
        if not is_main_result or producer.target not in ops.KERNELS or meta(producer).signal_dtype != torch.float32:
            continue
        if not all(_only_multiplies(user, node) for user in node.users):
            continue
        if producer.target is ops.alias_free_snake:
            producer.update_kwarg("to_tf32", True)
        else:
            at = ops.EPILOGUE_AT[producer.target]
            producer.update_arg(at, producer.args[at]._replace(to_tf32=True))
        for user in list(node.users):
            with graph.fx.inserting_before(user):
                user.update_arg(1, graph.call(ops.for_rounded_input, user.args[1], layer=meta(user).layer))
