"""The passes over a graph, a file each.

`optimise` runs the passes that every traced graph gets. The engine then runs `constant_folding`, and on a GPU `regions`
and `buckets`; a replay adds `fusion_groups` and `branches`. `masks` gives each row of a padded batch its own length,
for buckets and batches of clips. The stream-state pass is in `../streaming`, and comes before all these.
"""

import torch

from ...kernels._common.validation import Config
from ...kernels.conv import tiling
from ..ir import Graph
from .fusion import fuse
from .joins import join_layers
from .layout import convert_layouts
from .stft import split_stfts
from .tf32 import round_in_producers
from .transposes import sink_transposes
from .uploads import upload_without_waiting


def optimise(traced: Graph, device: torch.device, backend: str, config: Config, *, epilogues: bool = True) -> Graph:
    """Return a graph that computes the same on our kernels.

    With `epilogues=False`, every sum and activation is a kernel of its own, which shows what fusing them gains.
    """
    if backend == "triton":
        split_stfts(traced)
        upload_without_waiting(traced, device)
    sink_transposes(traced, device)
    graph = fuse(traced, device, backend, config, epilogues)
    if backend == "triton" and epilogues:
        join_layers(graph, device)
    convert_layouts(graph)
    if backend == "triton" and tiling.uses_tf32(device):
        round_in_producers(graph)
    return graph
