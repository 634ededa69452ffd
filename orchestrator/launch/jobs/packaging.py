"""The plan of a job's upload: which local files go to the cluster, and what the config says there."""

import os
import re
import site
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orchestrator.config.loading import replace_settings, source_folders
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, did_you_mean
from orchestrator.installation import PACKAGE_FOLDER
from orchestrator.launch.jobs import paths
from orchestrator.launch.jobs.head_probe import HeadInfo, listing_digest
from orchestrator.launch.jobs.paths import Sizes, cluster_candidates, file_sizes, files_in

MAX_BYTES = 90 * 2**20  # Ray takes 100 MiB, which must hold this package too
MAX_BYTES_BESIDE = 20 * 2**20
INCLUDE = "--include"

_SECRET_NAME = re.compile(
    r"^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx|ppk|jks|keystore|kdbx|tfstate|tfvars)(\.|$)|secret|credential"
    r"|passw(or)?d|service.?account|(api|access).?key|kubeconfig|netrc|^kaggle\.json$|(^|[-_.])token(\.(txt|json))?$",
    re.IGNORECASE,
)
_PRIVATE_KEY, _BYTES_READ = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY"), 4096


@dataclass(frozen=True)
class Upload:
    """What a job takes to the cluster, and what it leaves."""

    values: dict[str, Any]
    """The config, with the cluster's paths."""
    files: list[Path]
    links: dict[str, str]
    """The cluster's path for each local one that is too large, yet is looked for beside the uploaded files."""
    named: list[str]
    implicit: list[Path]
    """The files that go only because they lie beside the code."""
    left_behind: dict[Path, str]
    """The reason for each entry beside the code that does not go."""
    replaced: dict[str, str]
    """The cluster's path that is used for each one that is named and not sent."""


@dataclass(frozen=True)
class InputPath:
    """A path that a setting or `--include` names, with the local files that it stands for."""

    key: str
    text: str
    path: str
    is_here: bool
    sizes: Sizes

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def candidates_on(self, head: HeadInfo) -> list[str]:
        return [path for path in cluster_candidates(self.path) if head.has(path)]

    def found_on(self, head: HeadInfo) -> str | None:
        """Its path on the cluster. If it is here too, the files there must have the same names and sizes."""
        found = [path for path in self.candidates_on(head) if not self.is_here or head.listings[path] == self._listing]
        return head.expanded(found[0]) if found else None

    def describe_mismatch(self, head: HeadInfo) -> str:
        if others := self.candidates_on(head):
            return f"the cluster's {head.expanded(others[0])} differs from it in the names or sizes of files"
        return "the cluster does not have it"

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.key}: {problem}", key=None if self.key == INCLUDE else self.key)

    @cached_property
    def _listing(self) -> str:
        return listing_digest(self.path)


class UploadPlan:
    """The local paths that a config names. Once the head has been probed for them, `resolve` gives the upload."""

    def __init__(self, config: Config, includes: Sequence[str], is_search: bool) -> None:
        self._sources, self._is_search = TaskSources(paths.with_originals(config)), is_search
        self._inputs: dict[tuple[str, str], InputPath] = {}
        paths.map_paths(self._sources.config, self._add_input)
        for text in includes:
            self._add_input(INCLUDE, text)

    @property
    def paths_to_probe(self) -> list[str]:
        return [path for one in self._inputs.values() for path in cluster_candidates(one.path)]

    @property
    def paths_to_compare(self) -> list[str]:
        """The paths whose files the head must list. That is slow, so they are only those that might not be sent."""
        here = [one for one in self._inputs.values() if one.is_here]
        is_full = sum(one.size for one in here) + sum(file_sizes(self._sources.code, MAX_BYTES).values()) > MAX_BYTES
        might_stay = [one for one in here if (is_full and one.sizes) or self._may_be_written(one)]
        return [path for one in might_stay for path in cluster_candidates(one.path)]

    def resolve(self, head: HeadInfo, root: str) -> Upload:
        """Decide what is sent. Each file will lie at its own absolute path below `root`."""
        on_cluster = {
            name: path for name, one in self._inputs.items() if (path := self._required_cluster_path(one, head))
        }
        code = file_sizes(self._sources.code, MAX_BYTES)
        while True:
            sent = {name: one for name, one in self._inputs.items() if name not in on_cluster}
            sizes = code | {file: size for one in sent.values() for file, size in one.sizes.items()}
            if sum(sizes.values()) <= MAX_BYTES:
                break
            data = [one for one in sent.values() if one.sizes]
            if not data:
                raise InputError(f"The task's Python files exceed {MAX_BYTES >> 20} MiB. Give it a folder of its own.")
            one = max(data, key=lambda one: (one.found_on(head) is not None, one.size))
            on_cluster[one.key, one.text] = one.found_on(head) or self._refuse_as_large(one, head)

        def cluster_path(key: str, text: str) -> str:
            is_fixed = text[:1] in "/~" and (key, text) in self._inputs
            return on_cluster.get((key, text), root + paths.absolute(text)) if is_fixed else text

        beside, left_behind = self._sources.beside(sizes, MAX_BYTES - sum(sizes.values()))
        links = self._links(on_cluster)
        files = [file for file in sorted(sizes | beside) if not any(map(file.is_relative_to, links))]
        unsent = [Path(self._inputs[name].path) for name in on_cluster]
        asked = self._sources.named.union(*(one.sizes for one in sent.values()))
        return Upload(
            values=paths.map_paths(self._sources.config, cluster_path),
            files=files,
            links=links,
            named=list(dict.fromkeys(one.path for one in sent.values() if one.sizes)),
            implicit=[file for file in files if file not in asked],
            left_behind={path: why for path, why in left_behind.items() if not any(map(path.is_relative_to, unsent))},
            replaced={self._inputs[name].path: there for name, there in on_cluster.items()},
        )

    def _add_input(self, key: str, text: str) -> str:
        if self._is_search or key != "tune.start_from":
            found = paths.matches(path := paths.absolute(text))
            files = () if key in paths.CODE_KEYS else (file for match in found for file in _files_for(key, match))
            self._inputs[key, text] = InputPath(key, text, path, bool(found), file_sizes(files, MAX_BYTES))
        return text

    def _required_cluster_path(self, one: InputPath, head: HeadInfo) -> str | None:
        """The input's path on the cluster, if the setting means that one however small it is."""
        if not one.is_here and not one.candidates_on(head):
            hint = did_you_mean(Path(one.path).name, [path.name for path in Path(one.path).parent.glob("*")])
            raise one.refusal(f"there is nothing at {one.path}, either here or on the cluster's head.{hint}")
        if one.key in paths.RUN_KEYS and one.is_here and head.has(submitted := paths.under_runs(one.path)):
            raise one.refusal(
                f"{one.path} is here, and was also trained on the cluster. For the cluster's, give "
                f"{head.expanded(submitted)}. For this one, move it to another name."
            )
        if one.is_here and not (self._may_be_written(one) and one.candidates_on(head)):
            return None
        if there := one.found_on(head):
            return there
        raise one.refusal(
            f"{one.path} is here, and {one.describe_mismatch(head)}. To send this one, add --include {one.path}. "
            "To use the cluster's, move this one to another name."
        )

    def _may_be_written(self, one: InputPath) -> bool:
        """Whether the task might write to the path, as to a shared log or cache, so that a copy would not do."""
        is_included = any(other.key == INCLUDE and other.path == one.path for other in self._inputs.values())
        return paths.is_own_option(self._sources.config, one.key) and one.text[:1] in "/~" and not is_included

    def _links(self, on_cluster: dict[tuple[str, str], str]) -> dict[str, str]:
        links = {
            self._inputs[key, text].path: there
            for (key, text), there in on_cluster.items()
            if key == INCLUDE or text[:1] not in "/~"
        }
        for path in links:
            if not Path(path).exists() and any(character in path for character in "*?["):
                raise InputError(f"{path} is too large to send, and is a glob. Give it as the cluster's absolute path.")
        return {path: there for path, there in links.items() if not set(map(str, Path(path).parents)) & set(links)}

    def _refuse_as_large(self, one: InputPath, head: HeadInfo) -> str:
        way_out = "a path that all nodes share" if one.key == INCLUDE else "a URI or a path that all nodes share"
        example = "" if one.key == INCLUDE else f", as in {one.key}=/mnt/shared/{Path(one.path).name}"
        raise one.refusal(
            f"{one.path} is too large to upload with the job, which takes {MAX_BYTES >> 20} MiB in all, and "
            f"{one.describe_mismatch(head)}. Copy it to {way_out}, and name that{example}."
        )


def _files_for(key: str, path: Path) -> Iterator[Path]:
    """The files at a path that the setting needs."""
    if key not in paths.RUN_KEYS:
        yield from files_in(path)
    elif paths.is_run(folder := path if path.is_dir() else path.parent):
        unused = ["earlier", "train.log", "ray.log", *(["checkpoints"] if key == "task.init_from" else [])]
        yield from files_in(folder, exclude=unused)
    else:
        yield from files_in(path)
        yield from files_in(folder / "config.json")  # of an export, which says how many heads the weights are for


class TaskSources:
    """The user's code, and the files that lie beside it."""

    def __init__(self, config: Config) -> None:
        modules = [name.rpartition(":")[0] for name in (config.task.name, config.optimizer.name)]
        packages = {module.partition(".")[0] for module in modules if module and not module.endswith(".py")}
        folders = [folder for folder in dict.fromkeys(source_folders(config)) if folder.is_dir()]
        self._entries = [entry for folder in folders for entry in paths.entries(folder) if entry != PACKAGE_FOLDER]
        named = [Path(module) for module in modules if module.endswith(".py") and Path(module).is_file()]
        self._entries += named
        if config.task.import_from is None and (found := next(filter(None, map(_checkout, sorted(packages))), None)):
            config = replace_settings(config, {"task.import_from": str(found.parent)})
            self._entries.append(found)
        self.config = config
        """The config, with `task.import_from` set for a package that only this machine's Python finds."""
        self._ignored = {
            path for folder in {entry.parent for entry in self._entries} for path in _ignored_by_git(folder)
        }
        named += [entry for entry in self._entries if entry.name.removesuffix(".py") in packages]
        self.named = {file for entry in named for file in files_in(entry) if file.suffix == ".py"}
        self.code = [
            file
            for entry in self._entries
            if entry in named or entry.is_file() or (entry / "__init__.py").exists()
            for file in files_in(entry)
            if file.suffix == ".py" and (file in self.named or not self._why_private(file))
        ]

    def beside(self, sent: Sizes, budget: int) -> tuple[Sizes, dict[Path, str]]:
        """The other files to upload within `budget` bytes, and the reason for each entry that is left out."""
        budget, listed, taken, left = min(budget, MAX_BYTES_BESIDE), dict[Path, Sizes](), Sizes(), dict[Path, str]()
        for entry in self._entries:  # a folder goes whole or not at all: half of one would be misread
            with suppress(PermissionError):  # what the user cannot read, the task cannot either
                sizes = file_sizes((file for file in files_in(entry) if file not in sent), budget)
                if reason := next(filter(None, map(self._why_private, sizes)), None):
                    left[entry] = reason
                else:
                    listed[entry] = sizes
        for entry, sizes in sorted(listed.items(), key=lambda pair: sum(pair[1].values())):
            if sum(sizes.values()) > budget:
                left[entry] = "too large"
            else:
                taken |= sizes
                budget -= sum(sizes.values())
        return taken, left

    def _why_private(self, file: Path) -> str | None:
        if not self._ignored.isdisjoint((file, *file.parents)):
            return "git ignores it, or part of it"
        return "may hold a secret" if _looks_secret(file) else None


def _checkout(package: str) -> Path | None:
    """The path of a package that is found by an editable install or PYTHONPATH, and so is in no index."""
    spec = None if package in ("orchestrator", "__main__", *sys.stdlib_module_names) else find_spec(package)
    if spec is None:
        return None
    path = Path(next(iter(spec.submodule_search_locations or ()), str(spec.origin))).absolute()
    is_installed = any(path.is_relative_to(folder) for folder in (*site.getsitepackages(), site.getusersitepackages()))
    return None if is_installed else path


def _ignored_by_git(folder: Path) -> set[Path]:
    """What git ignores in a folder: nothing where there is no repository, or where it ignores the folder itself."""
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listed = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
    except FileNotFoundError:
        return set()
    return {folder / os.fsdecode(name) for name in listed.split(b"\0")} - {folder}


def _looks_secret(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(_SECRET_NAME.search(file.name) or _PRIVATE_KEY.search(stream.read(_BYTES_READ)))
