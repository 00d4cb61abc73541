"""Traces a call of a PyTorch module into a `torch.fx` graph, rewrites that graph, and runs it. It knows no model.

1. `tracing` records one call as a `Graph` (`ir.py`). `guards` notes what must stay the same for the graph to be valid.
2. `passes` holds the rewrites, one per file. They make the graph call our kernels, through the functions in `ops.py`.
3. `engine.Engine` prepares the weights and runs the graph, on a GPU from CUDA graphs.
"""
