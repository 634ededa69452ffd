"""Which files travel with a job, and what its config says on the cluster.

The user's code, and the files that lie beside it.

What does not leave this machine unless the user names it.

A path that a setting names, and whether the cluster has the same there.
"""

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
from orchestrator.launch.jobs.head_probe import listing_of
from orchestrator.launch.jobs.paths import (
    CODE_KEYS,
    RUN_KEYS,
    Head,
    Sizes,
    absolute,
    among_runs,
    candidates,
    entries,
    files_in,
    is_own_option,
    is_run,
    matches,
    sized,
    with_originals,
    with_paths,
)

_SECRET_NAME = re.compile(
    r"^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx|ppk|jks|keystore|kdbx|tfstate|tfvars)(\.|$)|secret|credential"
    r"|passw(or)?d|service.?account|(api|access).?key|kubeconfig|netrc|^kaggle\.json$|(^|[-_.])token(\.(txt|json))?$",
    re.IGNORECASE,
)
_PRIVATE_KEY, _BYTES_READ = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY"), 4096

MAX_BYTES_BESIDE = 20 * 2**20

INCLUDE = "--include"

MAX_BYTES = 90 * 2**20  # Ray takes 100 MiB, which must hold this package too


def looks_secret(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(_SECRET_NAME.search(file.name) or _PRIVATE_KEY.search(stream.read(_BYTES_READ)))


def ignored_by_git(folder: Path) -> set[Path]:
    """The files and folders in it. None where there is no repository, or where git ignores the folder itself."""
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listed = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
    except FileNotFoundError:
        return set()
    return {folder / os.fsdecode(name) for name in listed.split(b"\0")} - {folder}


class Sources:
    def __init__(self, config: Config) -> None:
        modules = [name.rpartition(":")[0] for name in (config.task.name, config.optimizer.name)]
        packages = {module.partition(".")[0] for module in modules if module and not module.endswith(".py")}
        folders = [folder for folder in dict.fromkeys(source_folders(config)) if folder.is_dir()]
        self._entries = [entry for folder in folders for entry in entries(folder) if entry != PACKAGE_FOLDER]
        named = [Path(module) for module in modules if module.endswith(".py") and Path(module).is_file()]
        self._entries += named
        if config.task.import_from is None and (found := next(filter(None, map(_checkout, sorted(packages))), None)):
            config = replace_settings(config, {"task.import_from": str(found.parent)})
            self._entries.append(found)
        self.config = config
        """With `task.import_from` set for a package that only this machine's Python finds."""
        self._ignored = {
            path for folder in {entry.parent for entry in self._entries} for path in ignored_by_git(folder)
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

    def beside(self, sent: Sizes, room: int) -> tuple[Sizes, dict[Path, str]]:
        """What else goes, and why the rest does not. A folder goes whole or not at all: half would be misread."""
        room, listed, taken, left = min(room, MAX_BYTES_BESIDE), dict[Path, Sizes](), Sizes(), dict[Path, str]()
        for entry in self._entries:
            with suppress(PermissionError):  # what the user cannot read, the task cannot either
                sizes = sized((file for file in files_in(entry) if file not in sent), room)
                if reason := next(filter(None, map(self._why_private, sizes)), None):
                    left[entry] = reason
                else:
                    listed[entry] = sizes
        for entry, sizes in sorted(listed.items(), key=lambda pair: sum(pair[1].values())):
            if sum(sizes.values()) > room:
                left[entry] = "too large"
            else:
                taken |= sizes
                room -= sum(sizes.values())
        return taken, left

    def _why_private(self, file: Path) -> str | None:
        if not self._ignored.isdisjoint((file, *file.parents)):
            return "git ignores it, or part of it"
        return "may hold a secret" if looks_secret(file) else None


def _checkout(package: str) -> Path | None:
    """Where it lies, if that is by an editable install or PYTHONPATH, so that no index has it."""
    spec = None if package in ("orchestrator", "__main__", *sys.stdlib_module_names) else find_spec(package)
    if spec is None:
        return None
    path = Path(next(iter(spec.submodule_search_locations or ()), str(spec.origin))).absolute()
    is_installed = any(path.is_relative_to(folder) for folder in (*site.getsitepackages(), site.getusersitepackages()))
    return None if is_installed else path


@dataclass(frozen=True)
class Input:
    key: str
    text: str
    path: str
    is_here: bool
    sizes: Sizes

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def namesakes_on(self, head: Head) -> list[str]:
        return [path for path in candidates(self.path) if head.has(path)]

    def found_on(self, head: Head) -> str | None:
        """Where it is here too, only one whose files have the same names and sizes counts."""
        found = [path for path in self.namesakes_on(head) if not self.is_here or head.listings[path] == self._listing]
        return head.expanded(found[0]) if found else None

    def how_it_lacks(self, head: Head) -> str:
        if others := self.namesakes_on(head):
            return f"the cluster's {head.expanded(others[0])} differs from it in the names or sizes of files"
        return "the cluster does not have it"

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.key}: {problem}", key=None if self.key == INCLUDE else self.key)

    @cached_property
    def _listing(self) -> str:
        return listing_of(self.path)


@dataclass(frozen=True)
class Packed:
    values: dict[str, Any]
    files: list[Path]
    links: dict[str, str]
    """For what is too large, yet is looked for beside the files that travel: its path here, and on the cluster."""
    named: list[str]
    unasked: list[Path]
    left_behind: dict[Path, str]
    """With the reason for each."""
    replaced: dict[str, str]
    """What is named and not sent, and the cluster's path that is used for it."""


class UploadPlan:
    def __init__(self, config: Config, includes: Sequence[str], is_search: bool) -> None:
        self._sources, self._is_search = Sources(with_originals(config)), is_search
        self._inputs: dict[tuple[str, str], Input] = {}
        with_paths(self._sources.config, self._note)
        for text in includes:
            self._note(INCLUDE, text)

    @property
    def paths_to_ask_about(self) -> list[str]:
        return [path for one in self._inputs.values() for path in candidates(one.path)]

    @property
    def paths_to_compare(self) -> list[str]:
        """Only those that might stay, since the head must list all that is in them."""
        here = [one for one in self._inputs.values() if one.is_here]
        is_full = sum(one.size for one in here) + sum(sized(self._sources.code, MAX_BYTES).values()) > MAX_BYTES
        might_stay = [one for one in here if (is_full and one.sizes) or self._may_be_written(one)]
        return [path for one in might_stay for path in candidates(one.path)]

    def pack(self, head: Head, root: str) -> Packed:
        """Each file will lie at its own absolute path below `root`."""
        staying = {name: path for name, one in self._inputs.items() if (path := self._stays_anyway(one, head))}
        code = sized(self._sources.code, MAX_BYTES)
        while True:
            going = {name: one for name, one in self._inputs.items() if name not in staying}
            sizes = code | {file: size for one in going.values() for file, size in one.sizes.items()}
            if sum(sizes.values()) <= MAX_BYTES:
                break
            data = [one for one in going.values() if one.sizes]
            if not data:
                raise InputError(f"The task's Python files exceed {MAX_BYTES >> 20} MiB. Give it a folder of its own.")
            one = max(data, key=lambda one: (one.found_on(head) is not None, one.size))
            staying[one.key, one.text] = one.found_on(head) or self._refuse_as_large(one, head)

        def on_the_cluster(key: str, text: str) -> str:
            is_fixed = text[:1] in "/~" and (key, text) in self._inputs
            return staying.get((key, text), root + absolute(text)) if is_fixed else text

        beside, left_behind = self._sources.beside(sizes, MAX_BYTES - sum(sizes.values()))
        links = self._links(staying)
        files = [file for file in sorted(sizes | beside) if not any(map(file.is_relative_to, links))]
        stayed = [Path(self._inputs[name].path) for name in staying]
        asked = self._sources.named.union(*(one.sizes for one in going.values()))
        return Packed(
            values=with_paths(self._sources.config, on_the_cluster),
            files=files,
            links=links,
            named=list(dict.fromkeys(one.path for one in going.values() if one.sizes)),
            unasked=[file for file in files if file not in asked],
            left_behind={path: why for path, why in left_behind.items() if not any(map(path.is_relative_to, stayed))},
            replaced={self._inputs[name].path: there for name, there in staying.items()},
        )

    def _note(self, key: str, text: str) -> str:
        if self._is_search or key != "tune.start_from":
            found = matches(path := absolute(text))
            files = () if key in CODE_KEYS else (file for match in found for file in _files_for(key, match))
            self._inputs[key, text] = Input(key, text, path, bool(found), sized(files, MAX_BYTES))
        return text

    def _stays_anyway(self, one: Input, head: Head) -> str | None:
        """Its path on the cluster, if that is what the setting means however small it is."""
        if not one.is_here and not one.namesakes_on(head):
            hint = did_you_mean(Path(one.path).name, [path.name for path in Path(one.path).parent.glob("*")])
            raise one.refusal(f"there is nothing at {one.path}, either here or on the cluster's head.{hint}")
        if one.key in RUN_KEYS and one.is_here and head.has(submitted := among_runs(one.path)):
            raise one.refusal(
                f"{one.path} is here, and was also trained on the cluster. For the cluster's, give "
                f"{head.expanded(submitted)}. For this one, move it to another name."
            )
        if one.is_here and not (self._may_be_written(one) and one.namesakes_on(head)):
            return None
        if there := one.found_on(head):
            return there
        raise one.refusal(
            f"{one.path} is here, and {one.how_it_lacks(head)}. To send this one, add --include {one.path}. "
            "To use the cluster's, move this one to another name."
        )

    def _may_be_written(self, one: Input) -> bool:
        """As a shared log or cache is, so that a copy would not do."""
        is_included = any(other.key == INCLUDE and other.path == one.path for other in self._inputs.values())
        return is_own_option(self._sources.config, one.key) and one.text[:1] in "/~" and not is_included

    def _links(self, staying: dict[tuple[str, str], str]) -> dict[str, str]:
        links = {
            self._inputs[key, text].path: there
            for (key, text), there in staying.items()
            if key == INCLUDE or text[:1] not in "/~"
        }
        for path in links:
            if not Path(path).exists() and any(character in path for character in "*?["):
                raise InputError(f"{path} is too large to send, and is a glob. Give it as the cluster's absolute path.")
        return {path: there for path, there in links.items() if not set(map(str, Path(path).parents)) & set(links)}

    def _refuse_as_large(self, one: Input, head: Head) -> str:
        way_out = "a path that all nodes share" if one.key == INCLUDE else "a URI or a path that all nodes share"
        example = "" if one.key == INCLUDE else f", as in {one.key}=/mnt/shared/{Path(one.path).name}"
        raise one.refusal(
            f"{one.path} is too large to travel with the job, which carries {MAX_BYTES >> 20} MiB in all, and "
            f"{one.how_it_lacks(head)}. Copy it to {way_out}, and name that{example}."
        )


def _files_for(key: str, path: Path) -> Iterator[Path]:
    if key not in RUN_KEYS:
        yield from files_in(path)
    elif is_run(folder := path if path.is_dir() else path.parent):
        unused = ["earlier", "train.log", "ray.log", *(["checkpoints"] if key == "task.init_from" else [])]
        yield from files_in(folder, leaving_out=unused)
    else:
        yield from files_in(path)
        yield from files_in(folder / "config.json")  # of an export, which says how many heads the weights are for
