"""The benchmarks of `workbench bench`, one module each."""
