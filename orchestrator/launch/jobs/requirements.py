"""A job's runtime environment: the versions that it needs, what pip must add to the cluster's, and its variables."""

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
from orchestrator.launch.jobs.head_probe import HeadInfo
from orchestrator.registry import task_spec

# As in pyproject.toml. Installed metadata would be missing in a bare checkout, and stale in an editable install.
PYTHON = ">=3.11"
ALWAYS = (
    "click>=8.2",
    "numpy>=2.0.2",
    "psutil>=6",
    "pyarrow>=23",
    "pydantic>=2.11",
    "ray[train,tune,default]>=2.61,<2.62",
    "rich>=14",
    "ruamel.yaml>=0.18",
    "safetensors>=0.5",
    "torch>=2.11,<2.14",
)
SOMETIMES = (
    "bitsandbytes>=0.51",
    "huggingface-hub>=2.4",
    "matplotlib>=3.9",
    "mlflow-skinny>=3.19",
    "optuna>=5",
    "peft>=0.22",
    "pillow>=13",
    "python-calamine>=0.12",
    "tensorboard>=2.22",
    "transformers>=5.27,<6",
    "wandb>=0.32",
)

_TRACKERS = {"tensorboard": "tensorboard", "mlflow": "mlflow-skinny", "wandb": "wandb"}
_NESTED = re.compile(r"(?:-r\s*|--requirement[\s=]+)(.+)")
_INDEX_OPTION = re.compile(r"(-i|-f|--(extra-)?index-url|--find-links|--no-index|--trusted-host|--pre|--only-binary)\b")
_PINNED = ("ray", "torch")
_STOP_SECONDS = 600
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_RESERVED_VARIABLES = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_AUTH_MODE", "CUDA_VISIBLE_DEVICES")


@dataclass
class RequirementsFile:
    """The contents of the user's `--requirements` file."""

    requirements: list[Requirement] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """The lines that say where pip looks. They may hold a password."""


def our_requirements(config: Config, is_search: bool) -> list[Requirement]:
    """What this package needs for the config, with the optional packages that the config uses."""

    def values(option: str) -> set[object]:
        tried = config.tune.listed_values(f"task.options.{option}") if is_search else []
        return {config.task.options[option], *tried}

    optional = {_TRACKERS[name] for name in config.tracking.trackers}
    if is_search:
        optional |= {"matplotlib", "optuna"} if config.tune.search == "optuna" else {"matplotlib"}
    if (spec := task_spec(config.task.name)) and spec.packages:
        optional |= spec.packages(values)
    if config.task.is_built_in and "hf://datasets/" in repr([config.data, config.tune if is_search else None]):
        optional.add("huggingface-hub")
    if config.task.is_built_in and re.search(r"(?i)\.(xls|ods|zip)", repr(config.data)):  # an archive may hold one
        optional.add("python-calamine")
    return [*map(Requirement, ALWAYS), *(one for one in map(Requirement, SOMETIMES) if one.name in optional)]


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
                f"Ray version mismatch: {cluster} runs Ray {_judged(version, one)}, and this job needs "
                f"ray{_bounds(one)}. A job cannot bring its own Ray: start the cluster with that version."
            )


def check_python(head: HeadInfo, cluster: str) -> None:
    if not SpecifierSet(PYTHON).contains(head.python_version.rstrip("+"), prereleases=True):
        raise InputError(
            f"Python version mismatch: {cluster} runs Python {head.python_version}, and orchestrator needs "
            f"Python {PYTHON}. Start the cluster from an image or environment with such a Python."
        )


def version_note(head: HeadInfo) -> str | None:
    """A sentence on the cluster's Python, Ray and torch, where their versions differ from this machine's."""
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


def missing_requirements(
    head: HeadInfo, ours: Sequence[Requirement], users: Sequence[Requirement], cluster: str
) -> list[Requirement]:
    """The requirements that the head does not meet. Only the user's own may ask for another torch."""
    theirs, own = ([one for need in needs for one in _unmet(head, need)] for needs in (users, ours))
    if "torch" not in names_of(theirs) and (torch := next((one for one in own if one.name == "torch"), None)):
        has = f"torch {_judged(version, torch)}" if (version := _installed(head).get("torch")) else "no torch"
        raise InputError(
            f"{cluster} has {has}, and orchestrator needs torch{_bounds(torch)}. Install the build "
            "that suits its GPUs on every node, or name one in a --requirements file."
        )
    return list(dict.fromkeys([*theirs, *own]))


def pip_lines(head: HeadInfo, missing: Sequence[Requirement], users: RequirementsFile) -> list[str]:
    """The requirements for pip. Ray and torch are pinned, so that it fails where a package would replace them."""
    installed, named = _installed(head), names_of(missing)
    # Without the local part, since a head may have the CPU build of its workers' torch.
    pins = [f"{name}=={Version(installed[name]).public}" for name in _PINNED if name in installed.keys() - named]
    # The user's that are met go too, or pip might move one out of its range.
    met = [one for one in users.requirements if one not in missing and not one.marker]
    return [*users.options, *map(str, [*missing, *met]), *pins]


def names_of(requirements: Sequence[Requirement]) -> list[str]:
    return list(dict.fromkeys(canonicalize_name(one.name) for one in requirements))


def _unmet(head: HeadInfo, need: Requirement, extra: str = "", within: tuple[str, ...] = ()) -> Iterator[Requirement]:
    """Yield the requirement if the head does not meet it, or else what the head lacks of its extras."""
    markers = {
        "python_version": ".".join(head.python_version.split(".")[:2]),
        "python_full_version": head.python_version,
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": head.machine,
        "extra": extra,
    }
    if str(need) in within or (need.marker and not need.marker.evaluate(markers)):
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


def _installed(head: HeadInfo) -> dict[str, str]:
    return {canonicalize_name(name): version for name, version in head.versions.items()}


def _judged(version: str, need: Requirement) -> str:
    """The version, with the side on which it misses the requirement's bounds."""
    missed = {bound.operator[0] for bound in need.specifier if not bound.contains(version, prereleases=True)}
    return f"{version}, which is too {'new' if '<' in missed else 'old'}" if missed & {"<", ">"} else version


def _bounds(need: Requirement) -> str:
    """The requirement's specifier, with the lower bound first."""
    return ",".join(sorted(map(str, need.specifier), reverse=True))


def job_variables(flags: Iterable[str]) -> dict[str, str]:
    """The job's variables, from `--env` flags of the form NAME or NAME=VALUE. No error repeats a possible secret."""
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)}  # Ray's own 3 seconds allow no checkpoint
    for number, flag in enumerate(flags, 1):
        name, has_value, value = flag.partition("=")
        if not _NAME.fullmatch(name):
            raise InputError(f"--env number {number} is neither a variable's NAME nor NAME=VALUE.")
        if name in _RESERVED_VARIABLES:
            raise InputError(f"--env {name}: the cluster sets this itself. Leave it out.")
        if not has_value and name not in os.environ:
            which = name if name.isupper() else f"number {number}"
            raise InputError(f"--env {which}: no such variable is set here. Export it, and give its name without a $.")
        variables[name] = _escaped(value if has_value else os.environ[name])
    return variables


def unpassed_tracker_variables(trackers: Iterable[str], passed: Collection[str]) -> list[str]:
    """The trackers' variables that are set here and not passed to the job."""
    # They hold keys, so they are not sent unasked. But without them a run may go to another server, or to none.
    prefixes = tuple(f"{tracker.upper()}_" for tracker in trackers)
    return sorted(name for name in os.environ if name.startswith(prefixes) and name not in passed)


def _escaped(value: str) -> str:
    # Ray expands $NAME in a value, once, and has no escape. An unset ${NAME} vanishes, and so shields the $.
    return re.sub(r"\$(?=[\w{])", "$${ORCHESTRATOR_UNSET}", value)
