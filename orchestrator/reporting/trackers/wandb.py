"""The Weights & Biases tracker. Offline, each command writes a piece of the one run, and `wandb sync` joins them."""

import html
import shlex
import tempfile

import wandb

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import cache_folder
from orchestrator.reporting.trackers.source import media_key
from orchestrator.reporting.trackers.tracker import Ending, Row, Subject, Target, TrackedRun, metrics_of, position_of
from orchestrator.store.media import Media

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # W&B shows the last as killed
_ANSWER_SECONDS = 30


class WandbRun(TrackedRun):
    closes_steps = True

    def __init__(self, target: Target, subject: Subject, position: int) -> None:
        # W&B cannot write to a bucket.
        folder = target.folder.tracking.local or cache_folder(DataConfig()) / "tracking" / target.id
        folder.mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            id=target.id_of(subject),
            resume="allow",
            reinit="create_new",
            mode=None if target.destination.server else "offline",
            dir=folder,
            entity=target.destination.entity,
            project=target.destination.project,
            name=subject.name,
            group=subject.search and f"{subject.search}-{target.id[:6]}",  # a restarted search has the same name
            job_type="trial" if subject.key else "search" if subject.search else "run",
            tags=target.tags or None,
            config=subject.settings,
            allow_val_change=True,
            # All that W&B would collect by itself describes this process, which does not train.
            settings=wandb.Settings(
                console="off",
                disable_code=True,
                disable_git=True,
                symlink=False,
                init_timeout=_ANSWER_SECONDS,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                x_transaction_log_flush_interval=1,
            ),
        )
        is_offline = self._run.offline  # W&B has files of settings too
        # Online, the ledger may count rows that never left this machine. `step` is the first that the server lacks.
        self._position = position if is_offline else max(2 * self._run.step - 1, 0)
        # W&B drops what is logged for any step before this one.
        self._open_step = self._position // 2 + 1 if self._position else 0
        self._has_media = False
        self.where = f"wandb sync {shlex.quote(str(folder))}/wandb/offline-run-*" if is_offline else str(self._run.url)

    def position(self) -> int:
        return self._position

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            # W&B holds a step back, and adds to it. Only an image or a text, such as the test's, follows an evaluation.
            is_last = "train_loss" not in row and not self._has_media
            self._run.log(metrics_of(row), step=row["step"], commit=is_last)
            self._position, self._open_step = position_of(row), max(self._open_step, row["step"] + is_last)

    def log_media(self, step: int, item: Media) -> None:
        caption = f"step {step}" if step < self._open_step else None
        self._has_media, self._open_step = True, max(self._open_step, step)
        with tempfile.NamedTemporaryFile(suffix=".png") as file:
            if item.kind == "image":
                file.write(item.content)
                file.flush()
                value = wandb.Image(file.name, caption=caption)
            else:
                value = wandb.Html(_as_page(item.content.decode(), caption), inject=False)
            self._run.log({media_key(item.name): value}, step=self._open_step, commit=False)
        self._position = max(self._position, 2 * step)

    def close(self, ending: Ending, facts: dict[str, str]) -> None:
        self._run.config.update(facts, allow_val_change=True)
        self._run.summary.update({"status": ending.status, **ending.metrics})
        self._run.finish(_EXIT_CODES[ending.outcome])


def _as_page(text: str, caption: str | None) -> str:
    heading = f"<p>{caption}</p>" if caption else ""
    return f'<meta charset="utf-8">{heading}<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
