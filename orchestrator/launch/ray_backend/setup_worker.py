"""What a Ray of our own runs in place of its `setup_worker.py`, which imports all of Ray to start each worker.

It runs as a script, and imports only the standard library.
"""

import importlib.util
import json
import os
import shlex
import sys
from pathlib import Path

_CONTEXT, _PYTHON = "--serialized-runtime-env-context=", "--language=PYTHON"


def main(arguments: list[str]) -> None:
    """Apply a runtime environment that has only variables and a `py_executable`, and leave any other to Ray."""
    context = json.loads(next((one.removeprefix(_CONTEXT) for one in arguments if one.startswith(_CONTEXT)), "{}"))
    executable, variables = context.pop("py_executable", None), context.pop("env_vars", {})
    needs_expanding = any("$" in value for value in variables.values())
    if executable and _PYTHON in arguments and not needs_expanding and not any(context.values()):
        os.environ.update(variables)
        command = shlex.split(executable) + [one for one in arguments if not one.startswith((_CONTEXT, _PYTHON))]
    else:
        ray = importlib.util.find_spec("ray")
        assert ray and ray.origin
        command = [sys.executable, str(Path(ray.origin).parent / "_private/workers/setup_worker.py"), *arguments]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
