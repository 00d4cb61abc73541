"""The benchmarks of `workbench bench`. Each module's `suite(device, ...)` yields its cases one at a time."""
