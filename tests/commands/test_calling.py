"""A task that is defined in a real notebook kernel, or in a script."""

import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest
import torch
from click.testing import CliRunner
from nbclient import NotebookClient

import orchestrator
from orchestrator import InputError
from orchestrator.cli import main
from tests.support.events import in_tensorboard, near
from tests.support.plain import largest_difference
from tests.support.runs import ROOT, column, result, resumed_at, toy, weights
from tests.support.toys import Points
from tests.test_manual import first_block

DATA = """
import os, signal, torch, orchestrator
from torch.utils.data import TensorDataset
from orchestrator import Loss, Task
from shapes import WIDTH, squared

inputs = torch.randn(60, 3, generator=torch.Generator().manual_seed(1))
targets = inputs.sum(1, keepdim=True)
"""
TASK = """
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(3, WIDTH), torch.nn.Linear(WIDTH, 1))

class Line(Task):
    def model(self):
        return Net()

    def dataset(self, split):
        rows = {"train": slice(50), "validation": slice(50, 60)}.get(split)
        return rows and TensorDataset(inputs[rows], targets[rows])

    def loss(self, model, batch):
        return Loss(squared(model(batch[0]) - batch[1]).sum(), len(batch[1]))

    def predict(self, model, batch):
        return model(batch[0])[:, 0]

    def after_step(self, model, step):
        if step == 20 and "INTERRUPT" in os.environ:
            os.kill(os.getpid(), signal.SIGINT)  # as Jupyter's stop button does

config = {
    "task": {"name": Line},
    "training": {"duration": "200 steps", "global_batch_size": 10, "precision": "float64", "log_every": "1 step"},
    "optimizer": {"name": "sgd", "lr": 0.01},
    "resources": {"gpus": "none"},
    "output": "runs/<i>",
}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "shapes.py").write_text("WIDTH = 4\n\ndef squared(x):\n    return x * x\n")
    for name in ("ORCHESTRATOR_CACHE", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return folder


def in_a_kernel(project, **cells):
    """The outputs of each cell."""
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells.values()])
    NotebookClient(book, kernel_name="python3", allow_errors=True, resources={"metadata": {"path": project}}).execute()
    return {name: cell.outputs for name, cell in zip(cells, book.cells, strict=True)}


def printed(outputs):
    return "".join(output.text for output in outputs if output.output_type == "stream")


def shown(outputs):
    assert outputs[-1].output_type == "execute_result", outputs
    return outputs[-1].data["text/html"]


def cli(*arguments):
    outcome = CliRunner().invoke(main, list(map(str, arguments)))
    assert outcome.exit_code == 0, (outcome.output, outcome.exception)
    return outcome.stdout


@pytest.mark.ray
def test_a_notebooks_task_trains_stops_resumes_on_workers_and_outlives_the_notebook(project, tmp_path):
    cells = in_a_kernel(
        project,
        manual=first_block("docs/notebooks.md", "python") + "result",
        data=DATA,
        task=TASK,
        plan="orchestrator.plan(config)",
        mistake="orchestrator.run(config, {'optimiser.lr': 1})",
        whole="orchestrator.run(config, {'output': 'runs/whole'}, in_process=True)",
        stopped="os.environ['INTERRUPT'] = '1'\norchestrator.run(config, in_process=True)",
        resumed="del os.environ['INTERRUPT']\n"
        "orchestrator.run(config, {'task.name': '__main__:Line', 'resources.workers': 2, 'tracking': 'tensorboard'})",
        search="orchestrator.tune(config, {'tune.space': {'optimizer.lr': {'grid': [1e-4, 0.02]}}}, in_process=True)",
        edited=TASK.replace("return Net()", "return Net().train()") + "orchestrator.run(config)",
    )
    run = project / "runs/<i>"
    assert "Completed: 20 epochs done" in shown(cells["manual"])
    assert "<th>steps</th><td>200</td>" in shown(cells["plan"])
    assert [len(cells[name][-1].traceback) for name in ("mistake", "stopped")] == [1, 1]
    assert "Interrupted at step 21" in printed(cells["stopped"])
    assert resumed_at(printed(cells["resumed"])) == [21]
    assert "runs/&lt;i&gt;" in shown(cells["resumed"]) and "Warning: Changed" not in printed(cells["resumed"])
    assert result(run)["workers"] == 2 and largest_difference(weights(run), weights(project / "runs/whole")) < 1e-12
    starts = json.loads((run / "environment.json").read_text())["starts"]
    assert [(start["step"], len(start["workers"])) for start in starts] == [(0, 1), (21, 2)]
    assert in_tensorboard(run / "tracking/tensorboard", "train_loss") == near(enumerate(column(run, "train_loss"), 1))
    assert "<th>optimizer.lr</th><td>0.02</td>" in shown(cells["search"])
    assert re.search(r"Changed .*main_definitions.py", printed(cells["edited"]))
    (progress,) = [output for output in cells["whole"] if output.output_type == "display_data"]
    assert "200/200" in progress.data["text/plain"] and not re.search(r"^step ", printed(cells["whole"]), re.MULTILINE)

    moved = shutil.move(run, tmp_path / "moved")
    shutil.rmtree(project)
    shutil.rmtree(tmp_path / "cache")
    assert json.loads(cli("evaluate", moved, "--json"))["loss"] == pytest.approx(result(moved)["best"]["val_loss"])
    cli("predict", moved, "validation", "--out", tmp_path / "predicted.csv")
    assert len((tmp_path / "predicted.csv").read_text().splitlines()) == 1 + 10
    assert orchestrator.load_model(moved / "best")(torch.ones(1, 3, dtype=float)).item() == pytest.approx(3, abs=0.01)


def test_a_script_needs_no_guard_keeps_its_globals_and_its_folder_resumes_without_it(project, tmp_path):
    ending = """
seen = []
class Watched(Line):
    def after_step(self, model, step):
        seen.append(step)
        super().after_step(model, step)

class Unstorable(Line):
    def model(self):
        return stream and Net()

stream = (row for row in inputs)
try:
    orchestrator.run(config, {"task.name": Unstorable})
except orchestrator.InputError as error:
    print(error)
orchestrator.run(config, {"task.name": Unstorable, "output": "loose", "training.duration": "1 step"}, in_process=True)
print(type(orchestrator.load_model("loose")) is Net)
try:
    orchestrator.run(config, {"task.name": Watched, "output": "run"}, in_process=True)
except KeyboardInterrupt:
    print("seen", len(seen))
"""
    (project / "train.py").write_text(DATA + TASK + ending)
    options = {"cwd": tmp_path, "env": os.environ | {"INTERRUPT": "1"}}
    done = subprocess.run([sys.executable, project / "train.py"], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    assert "uses stream" in done.stdout
    assert "not stored" in done.stdout and "\nTrue\n" in done.stdout
    assert done.stdout.endswith("seen 21\n")

    run = tmp_path / "run"
    assert {file.name for file in run.glob("code/*.py")} == {"main_definitions.py", "main_values.py", "shapes.py"}
    shutil.rmtree(project)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(InputError, match=r"task\.import_from=RUN/code"):
        orchestrator.run(run / "config.yaml", in_process=True)
    cli("run", run / "config.yaml", "--in-process", f"task.import_from={run}/code")
    assert result(run)["steps"] == 200


def test_a_class_from_a_module_is_stored_by_its_name_and_an_instance_is_refused(tmp_path):
    config = toy("Points", tmp_path)
    orchestrator.run(config, {"task.name": Points, "optimizer.name": torch.optim.SGD}, in_process=True)
    assert "name: tests.support.toys:Points" in (tmp_path / "config.yaml").read_text()
    with pytest.raises(InputError, match='"name": Points, "options"'):
        orchestrator.plan(config, {"task.name": Points()})
