"""The Weights & Biases tracker. Offline, each command writes a piece of the one run, and `wandb sync` joins them."""

import shlex

import wandb

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import cache_folder
from orchestrator.reporting.trackers.tracker import Ending, Row, Subject, Target, TrackedRun, metrics_of, position_of

_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # W&B shows the last as killed
_ANSWER_SECONDS = 30


class WandbRun(TrackedRun):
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
        self.where = f"wandb sync {shlex.quote(str(folder))}/wandb/offline-run-*" if is_offline else str(self._run.url)

    def position(self) -> int:
        return self._position

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            # An evaluation is the last of its step. Otherwise W&B holds the row back, and adds to it.
            self._run.log(metrics_of(row), step=row["step"], commit="train_loss" not in row)
            self._position = position_of(row)

    def close(self, ending: Ending, facts: dict[str, str]) -> None:
        self._run.config.update(facts, allow_val_change=True)
        self._run.summary.update({"status": ending.status, **ending.metrics})
        self._run.finish(_EXIT_CODES[ending.outcome])
