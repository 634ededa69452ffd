"""Data sets on the Hugging Face Hub: their commits, the lists of their files, and downloads into the Hub's cache."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from orchestrator.data.progress import log
from orchestrator.errors import InputError
from orchestrator.formatting import byte_size, counted
from orchestrator.installation import is_installed, require
from orchestrator.storage.paths import StoragePath

_LOCATION = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:convert|pr)/[\w-]+|[^/]+))?(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_DOWNLOADS_AT_ONCE = 8
_WORTH_SAYING = 1 << 20


def is_on_hub(location: str) -> bool:
    return location.startswith("hf://")


def cached_repository(name: str, kind: str) -> Path | None:
    """The folder of a model or dataset in the Hub's cache, if it has one."""
    if not is_installed("huggingface_hub"):
        return None
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "--".join([f"{kind}s", *name.split("/")]))
    return folder if folder.is_dir() else None


@dataclass(frozen=True)
class HubLocation:
    """A file, folder or glob in a data set's repository."""

    repo: str
    revision: str
    path: str

    @classmethod
    def of(cls, location: str) -> "HubLocation":
        if (parts := _LOCATION.fullmatch(location)) is None:
            raise InputError(f"{location} is no data set's address. Write hf://datasets/OWNER/NAME[@REVISION][/PATH].")
        return cls(parts["repo"], unquote(parts["revision"] or "main"), (parts["path"] or "").strip("/"))

    def __str__(self) -> str:
        return f"hf://datasets/{self.repo}@{quote(self.revision, safe='')}/{self.path}".removesuffix("/")

    def pinned(self) -> "HubLocation":
        """The same at the commit that its revision is now. Without a network, that is the one last seen."""
        with self._asking():
            from huggingface_hub import HfApi

            revision = HfApi().resolve_revision(self.repo, repo_type="dataset", revision=self.revision)
            return replace(self, revision=str(revision.resolved))

    def sizes(self) -> dict[str, int]:
        """The bytes of each file in the whole repository, at a commit. See `is_listed`."""
        with self._asking():
            from huggingface_hub import snapshot_download

            if (sizes := self._cached_sizes()) is not None:
                return sizes
            # This stores the list of all files. Every repository has the second, and none keeps either from anyone.
            first = ["README.md", ".gitattributes"]
            folder = Path(
                snapshot_download(self.repo, repo_type="dataset", revision=self.revision, allow_patterns=first)
            )
            files = (path for path in folder.rglob("*") if path.is_file())
            return self._cached_sizes() or {str(path.relative_to(folder)): path.stat().st_size for path in files}

    @property
    def is_listed(self) -> bool:
        """Whether `sizes` has given the Hub's own list. If the Hub cannot be reached, it may know only cached files."""
        return self._cached_sizes() is not None

    def missing_bytes(self, names: Sequence[str]) -> int:
        """How much `download` would fetch."""
        missing = [name for name in names if self._cached(name) is None]
        sizes = self.sizes() if missing else {}
        return sum(sizes[name] for name in missing)

    def download(self, names: Sequence[str]) -> list[StoragePath]:
        """The files in the Hub's cache, by their paths in the repository."""
        with self._asking(), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            from huggingface_hub import hf_hub_download

            def fetch(name: str) -> str:
                return self._cached(name) or hf_hub_download(
                    self.repo, name, repo_type="dataset", revision=self.revision
                )

            if (size := self.missing_bytes(names)) > _WORTH_SAYING:
                what = f"{byte_size(size)} for {counted(len(names), 'file')} of {self.repo}"
                log(f"Downloading {what}")
            return [StoragePath(str(path)) for path in pool.map(fetch, names)]

    def _cached(self, name: str) -> str | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repo, name, repo_type="dataset", revision=self.revision)
        return path if isinstance(path, str) else None

    def _cached_sizes(self) -> dict[str, int] | None:
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            files = get_cached_repo_tree(self.repo, repo_type="dataset", revision=self.revision)
            return {file.path: file.size for file in files}
        return None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Report what the Hub refuses, and its being out of reach, as bad input."""
        require("Reading hf://datasets/", "huggingface_hub")
        from huggingface_hub import constants, errors, utils

        login = "log in with `hf auth login` or set HF_TOKEN"
        try:
            with utils.disable_progress_bars():
                yield
        except errors.GatedRepoError:
            problem = f"is gated. Ask for access on its page, and on each node {login}."
        except errors.RepositoryNotFoundError:
            problem = f"is not on the Hub. Check its name, or if it is private, {login}."
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision}. Give a branch, tag or commit."
        except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
            cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
            revision = self.revision[:8] if _COMMIT.fullmatch(self.revision) else self.revision
            problem = (
                f"is not all in {constants.HF_HUB_CACHE} at {revision}, and {cause}. Run `orchestrator prepare` "
                "with a network and the same HF_HOME."
            )
        except (OSError, errors.HFValidationError, errors.HTTPError, errors.XetDownloadError) as error:
            problem = f"cannot be downloaded: {' '.join(str(error).split())}"
        else:
            return
        raise InputError(f"The data set {self.repo} {problem}") from None
