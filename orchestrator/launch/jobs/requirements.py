"""The packages that a run needs: this one's, and those in the user's requirements file.

Whether a cluster's Python and Ray will do, and what pip must add to them.

A job's environment variables.
"""

import os
import platform
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.launch.jobs.paths import Head
from orchestrator.registry import task_spec

# As in pyproject.toml. Installed metadata would be missing in a bare checkout, and stale in an editable install.
PYTHON = ">=3.11"
ALWAYS = (
    "click>=8.2",
    "numpy>=2.0.2",
    "psutil>=6",
    "pyarrow>=23",
    "pydantic>=2.11",
    "ray[train,tune,default]>=2.61",
    "rich>=14",
    "ruamel.yaml>=0.18",
    "safetensors>=0.5",
    "torch>=2.11",
)
SOMETIMES = (
    "matplotlib>=3.9",
    "mlflow-skinny>=3.19",
    "optuna>=5",
    "peft>=0.22",
    "pillow>=13",
    "tensorboard>=2.22",
    "transformers>=5.27",
    "wandb>=0.32",
)

_TRACKERS = {"tensorboard": "tensorboard", "mlflow": "mlflow-skinny", "wandb": "wandb"}
_NESTED = re.compile(r"(?:-r\s*|--requirement[\s=]+)(.+)")
_INDEX_OPTION = re.compile(r"(-i|-f|--(extra-)?index-url|--find-links|--no-index|--trusted-host|--pre|--only-binary)\b")

_NEVER_UNASKED = ("ray", "torch")

_STOP_SECONDS = 600
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_THE_CLUSTERS_OWN = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_AUTH_MODE", "CUDA_VISIBLE_DEVICES")


@dataclass
class RequirementsFile:
    requirements: list[Requirement] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """The lines that say where pip looks. They may hold a password."""


def our_requirements(config: Config, is_search: bool) -> list[Requirement]:
    optional = _optional_packages(config, is_search)
    return [*map(Requirement, ALWAYS), *(one for one in map(Requirement, SOMETIMES) if one.name in optional)]


def _optional_packages(config: Config, is_search: bool) -> set[str]:
    def values(option: str) -> set[object]:
        tried = config.tune.ranges.get(f"task.options.{option}") if is_search else None
        return {config.task.options[option], *((tried and tried.values) or ())}

    wanted = {"matplotlib": is_search, "optuna": is_search and config.tune.search == "optuna"}
    wanted |= {_TRACKERS[name]: True for name in config.tracking.trackers}
    if (spec := task_spec(config.task.name)) and spec.packages:
        wanted |= dict.fromkeys(spec.packages(values), True)
    return {name for name, is_wanted in wanted.items() if is_wanted}


def read_requirements(path: Path, within: tuple[Path, ...] = ()) -> RequirementsFile:
    if path.resolve() in within:
        raise InputError(f"{path} includes itself.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"--requirements: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"--requirements: {path} is not UTF-8 text. Save it again as UTF-8.") from None
    read = RequirementsFile()
    for number, line in enumerate(lines, 1):
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if nested := _NESTED.fullmatch(line):
            inner = read_requirements(path.parent / nested[1], (*within, path.resolve()))
            read.requirements += inner.requirements
            read.options += inner.options
        elif _INDEX_OPTION.match(line):
            read.options.append(line)
        elif line:
            try:
                read.requirements.append(Requirement(line))
            except InvalidRequirement:
                raise InputError(
                    f"{path}:{number}: expected a package, as in einops>=0.8 or NAME @ URL, or an index option. "
                    "Hashes and editable or local packages cannot go to a cluster; put your own code beside the task."
                ) from None
    return read


def check_ray(version: str, needed: Sequence[Requirement], cluster: str) -> None:
    for one in needed:
        if canonicalize_name(one.name) == "ray" and (one.url or not one.specifier.contains(version, prereleases=True)):
            raise InputError(
                f"Ray version mismatch: {cluster} runs Ray {version}, and this job needs ray{one.specifier}. "
                "A job cannot bring its own Ray: start the cluster with that version."
            )


def check_python(head: Head, cluster: str) -> None:
    if not SpecifierSet(PYTHON).contains(head.python_version.rstrip("+"), prereleases=True):
        raise InputError(
            f"Python version mismatch: {cluster} runs Python {head.python_version}, and orchestrator needs "
            f"Python {PYTHON}. Start the cluster from an image or environment with such a Python."
        )


def other_versions(head: Head) -> str | None:
    """A sentence on those that will do, but are not this machine's."""
    installed = _installed(head)
    pairs = {
        "Python": (head.python_version, platform.python_version()),
        "Ray": (installed.get("ray"), metadata.version("ray")),
        "torch": (installed.get("torch"), metadata.version("torch")),
    }
    differing = [
        f"{name} {there} ({here} here)"
        for name, (there, here) in pairs.items()
        if there and there.split(".")[:2] != here.split(".")[:2]
    ]
    return f"The job uses the cluster's {' and '.join(differing)}." if differing else None


def lacking(head: Head, ours: Sequence[Requirement], users: Sequence[Requirement], cluster: str) -> list[Requirement]:
    """Those that the head does not meet. Only the user's own list may ask for another torch."""
    asked, unasked = ([one for need in needs for one in _unmet(head, need)] for needs in (users, ours))
    if "torch" not in names_of(asked) and (torch := next((one for one in unasked if one.name == "torch"), None)):
        has = _installed(head).get("torch")
        raise InputError(
            f"{cluster} has {f'torch {has}' if has else 'no torch'}, and orchestrator needs {torch}. Install the build "
            "that suits its GPUs on every node, or name one in a --requirements file."
        )
    return list(dict.fromkeys([*asked, *unasked]))


def pip_lines(head: Head, missing: Sequence[Requirement], users: RequirementsFile) -> list[str]:
    """The pins make pip fail, where some package would otherwise replace Ray or torch."""
    installed, named = _installed(head), names_of(missing)
    # Without the local part, since a head may have the CPU build of its workers' torch.
    pins = [f"{name}=={Version(installed[name]).public}" for name in _NEVER_UNASKED if name in installed.keys() - named]
    # The user's that are met go too, or pip might move one out of its range.
    met = [one for one in users.requirements if one not in missing and not one.marker]
    return [*users.options, *map(str, [*missing, *met]), *pins]


def names_of(requirements: Sequence[Requirement]) -> list[str]:
    return list(dict.fromkeys(canonicalize_name(one.name) for one in requirements))


def _unmet(head: Head, need: Requirement, extra: str = "", within: tuple[str, ...] = ()) -> Iterator[Requirement]:
    there = {
        "python_version": ".".join(head.python_version.split(".")[:2]),
        "python_full_version": head.python_version,
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": head.machine,
        "extra": extra,
    }
    if str(need) in within or (need.marker and not need.marker.evaluate(there)):
        return
    name = canonicalize_name(need.name)
    version = _installed(head).get(name)
    if version is None or need.url or not need.specifier.contains(version, prereleases=True):
        plain = Requirement(str(need))
        plain.marker = None
        yield plain
        return
    [listed] = [lines for given, lines in head.requires.items() if canonicalize_name(given) == name][-1:]
    for wanted in sorted(need.extras):
        for line in listed:
            if "extra" in line.partition(";")[2]:
                yield from _unmet(head, Requirement(line), wanted, (*within, str(need)))


def _installed(head: Head) -> dict[str, str]:
    return {canonicalize_name(name): version for name, version in head.versions.items()}


def job_variables(flags: Iterable[str]) -> dict[str, str]:
    """Each flag is NAME, for its value here, or NAME=VALUE. No error repeats what could be a secret."""
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)}  # Ray's own 3 seconds allow no checkpoint
    for number, flag in enumerate(flags, 1):
        name, has_value, value = flag.partition("=")
        if not _NAME.fullmatch(name):
            raise InputError(f"--env number {number} is neither a variable's NAME nor NAME=VALUE.")
        if name in _THE_CLUSTERS_OWN:
            raise InputError(f"--env {name}: the cluster sets this itself. Leave it out.")
        if not has_value and name not in os.environ:
            which = name if name.isupper() else f"number {number}"
            raise InputError(f"--env {which}: no such variable is set here. Export it, and give its name without a $.")
        variables[name] = _literal(value if has_value else os.environ[name])
    return variables


def trackers_variables_left_here(trackers: Iterable[str], passed: Collection[str]) -> list[str]:
    """They hold keys, so they do not travel unasked. But without them a run may go to another server, or to none."""
    prefixes = tuple(f"{tracker.upper()}_" for tracker in trackers)
    return sorted(name for name in os.environ if name.startswith(prefixes) and name not in passed)


def _literal(value: str) -> str:
    """Ray expands $NAME in a value, once, and has no escape. An unset ${NAME} vanishes, and so shields the $."""
    return re.sub(r"\$(?=[\w{])", "$${ORCHESTRATOR_UNSET}", value)
