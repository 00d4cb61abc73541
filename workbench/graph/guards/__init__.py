"""Guards detect that something has changed since a fast path was built, as torch.compile's guards do.

`modules` guards a module's own classes, hooks, attributes and tensors. `reads` guards whatever else its code has read,
which `watcher` finds by following a call.
"""
