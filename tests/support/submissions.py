"""Submitting a job with no cluster."""

import io
import os
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path
from zipfile import ZipFile

import pytest

from orchestrator.commands.job_entrypoint import run_job
from orchestrator.commands.jobs import Submission, SubmitOptions, describe
from orchestrator.config.loading import load_config
from orchestrator.launch.jobs import head_probe
from orchestrator.launch.jobs.bundle import write_bundle
from orchestrator.launch.jobs.head_probe import HeadInfo
from orchestrator.reporting.console import Console

TABULAR = "task: {name: tabular}\ndata: {train: rows.csv, target: y}\ntraining: {duration: 4 steps}\n"
OWN = "task: {name: 'task.py:Line', options: {path: numbers.txt}}\ntraining: {duration: 4 steps}\n"
TASK = """
import pathlib, torch
from orchestrator import Loss, Task

class Line(Task):
    def __init__(self, path, separator="/"):
        self.path = pathlib.Path(path)

    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return torch.tensor([[float(word)] for word in self.path.read_text().split()]) if split == "train" else None

    def loss(self, model, batch):
        return Loss(model(batch).square().sum(), len(batch))
"""
OPTIMIZER = "import torch\nclass Plain(torch.optim.SGD): pass\n"
LARGE = 100 * 2**20


class Simulation:
    """Submits a small project, and plays the cluster's part in this process while the project is out of sight."""

    def __init__(self, tmp_path):
        self.laptop, self.home, self.shared = (tmp_path / name for name in ("laptop", "home", "shared"))
        self.project, self._bundle = self.laptop / "project", tmp_path / "job"
        self.runs = Path(f"{self.home}/orchestrator-runs{self.project}/runs")
        self.sees_the_laptop = False
        rows = "".join(f"{number},{number % 2}\n" for number in range(40))
        self.write({"rows.csv": f"x,y\n{rows}", "task.py": TASK, "numbers.txt": "1 2 3", "own.yaml": OWN})
        self.write({"tabular.yaml": TABULAR})

    def write(self, files):
        """A number stands for an empty file of that size."""
        for name, content in files.items():
            (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else "")
            os.truncate(path, content if isinstance(content, int) else path.stat().st_size)

    @contextmanager
    def on_the_cluster(self):
        with pytest.MonkeyPatch.context() as patch, chdir("/"):
            patch.setenv("HOME", str(self.home))
            away = self.laptop.rename(self.laptop if self.sees_the_laptop else self.laptop.with_name("away"))
            try:
                yield
            finally:
                away.rename(self.laptop)

    def pack(self, file, *overrides, **options):
        with chdir(self.project):
            submission = Submission(*load_config(file, overrides), SubmitOptions(overrides, **options))
            with self.on_the_cluster():
                sizes = {path: head_probe.size_at(path) for path in submission.paths_to_probe}
                listings = {path: head_probe.listing_digest(path) for path in submission.paths_to_compare}
            head = HeadInfo("python", "3.11.0", "x86_64", str(self.home), {}, {}, sizes, listings)
            self.spec, upload = submission.resolve(head)
            self.logged = "\n".join(describe(upload, 0))
        self.sent = {os.path.relpath(file, self.project) for file in upload.files}
        return upload

    @contextmanager
    def arrived(self, *arguments, **options):
        upload, archive = self.pack(*arguments, **options), io.BytesIO()
        write_bundle(archive, self.spec, upload.values, upload.files)
        ZipFile(archive).extractall(self._bundle)
        try:
            with self.on_the_cluster():
                yield self._bundle
        finally:
            shutil.rmtree(self._bundle)

    def run(self, *arguments, **options):
        self.log = io.StringIO()
        with self.arrived(*arguments, **options) as bundle:
            return run_job(bundle, Console(self.log), in_process=True)

    def there(self, name):
        return Path(f"{self.spec.root}{self.project}", name)
