"""The configs that were tuned on the user's own devices, and are kept in their cache. `bench/tuning.py` writes them."""

import functools
import json
import os
import platform
from pathlib import Path

import torch

from .. import runtime
from . import config_spaces
from ._common.validation import Config, check_config

FORMAT, VERSION = "workbench-tuning", 1
Configs = dict[str, dict[str, Config]]  # by a device's name, and then by a kernel's name or a convolution's `layer_key`
changes = 0  # how often this process has stored configs, so that what was built from the old ones is built again


def path() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "workbench", "tuning.json").expanduser()


@functools.cache
def name_of(device: torch.device) -> str:
    """Return the name that a device has in the file. Machines that share a home folder may have different ones."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"


def read() -> Configs:
    """Return the file's configs. A file that is damaged, or is not ours, gives one warning and no configs."""
    try:
        saved, spaces = json.loads(path().read_bytes()), config_spaces()
        if (saved["format"], saved["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {saved['format']} {saved['version']}, and we read {FORMAT} {VERSION}")
        return {
            device: {key: check_config(config, spaces[key.partition(" ")[0]]) for key, config in configs.items()}
            for device, configs in saved["devices"].items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        runtime.warn_once(
            f"the tuned configs in {path()} are ignored, as it cannot be read ({runtime.describe(error)})"
        )
        return {}


@functools.cache
def configs_of(device: torch.device) -> dict[str, Config]:
    """Return the configs for this device. The file is read once."""
    return read().get(name_of(device), {})


def forget() -> None:
    """Make the kernels read the file again."""
    global changes
    changes += 1
    configs_of.cache_clear()
