"""For what can be measured only once in a process."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any


def python(code: str, **variables: str) -> str:
    search = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | search | variables, text=True)


def in_a_new_process(function: Callable[..., Any], *arguments: object, **variables: str) -> Any:
    """Its arguments are literals, and its result is JSON."""
    code = (
        f"import json; from {function.__module__} import {function.__name__} as f; print(json.dumps(f(*{arguments!r})))"
    )
    return json.loads(python(code, **variables).splitlines()[-1])
