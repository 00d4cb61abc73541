# The dependencies are listed once, in pyproject.toml.
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - pip:
      - -e .
