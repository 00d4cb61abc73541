"""Runs a traced graph with gradients.

1. `tracing` records a call, and notes where gradients stop. `norms` makes spectral norm one node.
2. `fusion` gives the convolutions their epilogues and channels-last images. `tapes` leaves the rest to autograd.
3. `backward` is the pass that derives the backward graph.
4. `engine` joins the two graphs as one autograd Function, and `captures` runs them from CUDA graphs.
"""
