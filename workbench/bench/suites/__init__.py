"""The benchmarks of `workbench bench`. Each has a table of cases, `SUITE`, which `runner.py` runs."""
