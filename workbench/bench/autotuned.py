"""Makes the configs of `triton.autotune` kernels into those of a benchmark, so that a panel can choose among them."""

import itertools
from collections.abc import Mapping
from typing import Any

from .kernel_benchmark import KernelBenchmark
from .sweep import distinct


class AutotunedBenchmark(KernelBenchmark):
    """Extends a benchmark's configs by the keys on which its autotuners' configs differ. A sweep tries their own only.

    `autotuners` has the configs of each autotuner that the function launches.
    """

    def __init__(self, benchmark: KernelBenchmark, autotuners: Mapping[Any, list[Any]]) -> None:
        vars(self).update(vars(benchmark))
        self._original, self._listed, self.fn = benchmark, autotuners, self._run
        self.configs, self.default = dict(benchmark.configs), dict(benchmark.default)
        self._keys: dict[Any, dict[str, str]] = {}  # for each autotuner, its own name for each of our keys
        self._made: dict[str, dict[Any, Any]] = {}
        on_gpu = all(checker.device.type == "cuda" for checker in self._checkers.values())
        for tuner, configs in autotuners.items():
            self._keys[tuner], settings = {}, [config.all_kwargs() for config in configs]
            for name in dict.fromkeys(itertools.chain(*settings)):
                if len(values := distinct([each.get(name) for each in settings])) > 1:
                    is_ambiguous = len(autotuners) > 1 or name in self.configs
                    key = f"{tuner.base_fn.__name__}.{name}" if is_ambiguous else name
                    self._keys[tuner][key], self.configs[key] = name, values
            self.default |= self._values_of(tuner, getattr(tuner, "best_config", configs[0]) if on_gpu else configs[0])

    def _values_of(self, tuner: Any, config: Any) -> dict[str, Any]:
        return {key: config.all_kwargs().get(name) for key, name in self._keys[tuner].items()}

    def triton_configs(self, config: Mapping[str, Any]) -> dict[Any, Any]:
        """Return each autotuner's `triton.Config` for our config. It has the hook of the most similar listed one."""
        from ..kernels._common.triton_internals import config_with

        if (key := repr(config)) in self._made:  # this runs inside every timed call
            return self._made[key]
        found = self._made[key] = {}
        for tuner, listed in self._listed.items():
            shared = [
                sum(config[key] == value for key, value in self._values_of(tuner, each).items()) for each in listed
            ]
            changes = {name: config[key] for key, name in self._keys[tuner].items()}
            found[tuner] = config_with(listed[shared.index(max(shared))], changes)
        return found

    def keywords(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the part of a config that the user's function takes."""
        return {key: config[key] for key in self._original.configs}

    def _run(self, *args: Any, **config: Any) -> Any:
        before = {tuner: tuner.configs for tuner in self._listed}
        try:
            for tuner, chosen in self.triton_configs(config).items():
                tuner.configs = [chosen]
            return self._original.fn(*args, **self.keywords(config))
        finally:
            for tuner, configs in before.items():
                tuner.configs = configs

    def code(self, config: Mapping[str, Any]) -> str:
        """Return code that makes each autotuner's `triton.Config`, or "" if one holds more than numbers and strings."""
        lines = ["import triton"]
        for tuner, chosen in self.triton_configs(config).items():
            options = {key: value for key, value in chosen.all_kwargs().items() if key not in chosen.kwargs}
            if not all(isinstance(value, int | float | str | None) for value in chosen.all_kwargs().values()):
                return ""
            arguments = ", ".join([repr(chosen.kwargs), *(f"{key}={value!r}" for key, value in options.items())])
            hook = ", with its pre_hook" * bool(chosen.pre_hook)
            name = f"{tuner.base_fn.__name__}_config"
            lines.append(f"{name} = triton.Config({arguments})  # give triton.autotune only this{hook}")
        return "\n".join(lines)

    def _grid(self) -> list[dict[str, Any]]:
        listed = [[self._values_of(tuner, each) for each in configs] for tuner, configs in self._listed.items()]
        combinations = itertools.product(self._original._grid(), *listed)
        grid = [{key: value for part in parts for key, value in part.items()} for parts in combinations]
        return distinct([self.default, *grid])
