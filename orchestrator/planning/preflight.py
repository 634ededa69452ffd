"""Refusing at the start what this installation would fail on in its first step: a driver, a card, or no compiler."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from orchestrator import compat
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.planning.devices import Devices
from orchestrator.planning.gpus import Gpu

_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA, by NVIDIA's release notes
_OLDER_BUILD = "torch's cu126 build (pytorch.org/get-started says how), which takes driver 525, V100 and Pascal"
_ONE_KERNEL = "import torch; torch.ones(1, device='cuda').add(1).item()"
_KERNEL_SECONDS = 120
_COMPILE_SWITCHES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")


def check_torch_suits(gpus: Sequence[Gpu]) -> None:
    """Refuse a driver or a card that this build of torch cannot use. CUDA is not started in this process."""
    for gpu in {(gpu.driver, gpu.capability): gpu for gpu in reversed(gpus)}.values():
        # The versions only raise a doubt, since a container may bring a newer driver library, and a build has PTX.
        if (doubt := _driver_doubt(gpu) or _card_doubt(gpu)) and not _runs_a_kernel(gpu):
            raise InputError(
                f"resources.gpus: torch {torch.__version__} cannot use GPU {gpu.number} ({gpu.name}) on "
                f"{socket.gethostname()}. {doubt}. To train on CPUs, set this to none.",
                key="resources.gpus",
            )


def _driver_doubt(gpu: Gpu) -> str | None:
    needed, driver = _OLDEST_DRIVERS.get(_major(torch.version.cuda), 0), _major(gpu.driver)
    if driver >= needed:
        return None
    has = f"the driver is {gpu.driver}" if driver else "the driver is older"
    other = f", or install {_OLDER_BUILD}" if driver >= _OLDEST_DRIVERS[12] else ""
    return f"It is built for CUDA {torch.version.cuda}, which needs driver {needed}, and {has}. Update it{other}"


def _card_doubt(gpu: Gpu) -> str | None:
    major, built = _major(gpu.capability), compat.cuda_architectures()
    if not (major and built) or any(one[0] == major and one[1] <= int(gpu.capability[-1]) for one in built):
        return None
    (oldest_major, oldest_minor), (newest_major, newest_minor) = min(built), max(built)
    other = _OLDER_BUILD if major <= oldest_major else "a build of torch for a newer CUDA"
    return (
        f"Its kernels are for compute capability {oldest_major}.{oldest_minor} to {newest_major}.{newest_minor}, and "
        f"the card's is {gpu.capability}. Install {other}"
    )


def _major(version: str | None) -> int:
    return int(first) if (first := (version or "").partition(".")[0]).isdecimal() else 0


def _runs_a_kernel(gpu: Gpu) -> bool:
    command = [sys.executable, "-P", "-c", _ONE_KERNEL]
    environment = os.environ | Devices(1, "cuda", (gpu,)).environment
    with suppress(subprocess.TimeoutExpired):
        return not subprocess.run(command, env=environment, capture_output=True, timeout=_KERNEL_SECONDS).returncode
    return True  # it may be compiling PTX, and training can tell more


def compiles(config: Config) -> bool:
    return config.training.compile and not any(os.environ.get(name) == "1" for name in _COMPILE_SWITCHES)


def check_can_compile(config: Config, device: str) -> None:
    if compiles(config) and (missing := missing_for_compile(device)):
        message = f"training.compile: {socket.gethostname()} lacks {missing}. Install that, or set this to false."
        raise InputError(message, key="training.compile")


def missing_for_compile(device: str) -> str | None:
    """What `torch.compile` needs on this kind of device, and would not find."""
    if device == "cuda":  # Triton builds a C module to launch its kernels
        language, variable, usual = "C", "CC", ["gcc", "clang"]
    else:
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    header = Path(sysconfig.get_path("include"), "Python.h")
    found = {
        f"a {language} compiler ({' or '.join(names)}; {variable} names another)": any(map(shutil.which, names)),
        "Python's headers (on Debian and Ubuntu, python3-dev)": header.exists(),
        "Triton (pip install triton)": device != "cuda" or find_spec("triton") is not None,
    }
    return " and ".join(name for name, is_there in found.items() if not is_there) or None
