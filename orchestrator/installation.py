"""This installation: its version, its folder, its platform, and which optional packages it has."""

import sys
from importlib.util import find_spec
from pathlib import Path

from orchestrator.errors import InputError

__version__ = "0.1.0"  # the build reads it here, and so does a checkout that is not installed

PACKAGE_FOLDER = Path(__file__).parent

_INSTALLED_AS = {"PIL": "pillow", "mlflow": "mlflow-skinny"}


def check_platform() -> None:
    if sys.platform == "win32":
        raise InputError("orchestrator does not run on Windows itself: install it in WSL 2, where it can use the GPU.")


def require(feature: str, *modules: str, key: str | None = None) -> None:
    """Refuse a feature whose modules are missing, with the install command. Call it before importing them."""
    if missing := [_INSTALLED_AS.get(module, module) for module in modules if not is_installed(module)]:
        raise InputError(f"{feature} needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}", key=key)


def is_installed(module: str) -> bool:
    # Python takes any folder of that name for a package, such as the `wandb` that W&B leaves in a project.
    spec = find_spec(module)
    return spec is not None and spec.origin is not None
