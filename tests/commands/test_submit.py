"""What travels and where it lands, with the cluster's part played in this process while the project is out of sight."""

import io
import os
import shutil
import subprocess
from contextlib import chdir, contextmanager
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest

import orchestrator
from orchestrator.commands import job_entrypoint
from orchestrator.commands.inference import evaluate, open_run
from orchestrator.commands.job_entrypoint import carry_out
from orchestrator.commands.jobs import Departure, Options, describe
from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.launch.jobs import head_probe
from orchestrator.launch.jobs.bundle import Given, unpack, unpack_here, write_bundle
from orchestrator.launch.jobs.paths import Head
from orchestrator.reporting.console import Console
from tests.support.plain import largest_difference
from tests.support.runs import weights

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


class Trip:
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
            departure = Departure(*load_config(file, overrides), Options(overrides, **options))
            with self.on_the_cluster():
                sizes = {path: head_probe.size_at(path) for path in departure.paths_to_ask_about}
                listings = {path: head_probe.listing_of(path) for path in departure.paths_to_compare}
            head = Head("python", "3.11.0", "x86_64", str(self.home), {}, {}, sizes, listings)
            self.order, packed = departure.pack(head)
            self.said = "\n".join(describe(packed, 0))
        self.sent = {os.path.relpath(file, self.project) for file in packed.files}
        return packed

    @contextmanager
    def arrived(self, *arguments, **options):
        packed, archive = self.pack(*arguments, **options), io.BytesIO()
        write_bundle(archive, self.order, packed.values, packed.files)
        ZipFile(archive).extractall(self._bundle)
        try:
            with self.on_the_cluster():
                yield self._bundle
        finally:
            shutil.rmtree(self._bundle)

    def run(self, *arguments, **options):
        self.log = io.StringIO()
        with self.arrived(*arguments, **options) as bundle:
            return carry_out(bundle, Console(self.log), in_process=True)

    def there(self, name):
        return Path(f"{self.order.root}{self.project}", name)


@pytest.fixture
def trip(tmp_path):
    return Trip(tmp_path)


def test_a_table_travels_and_the_run_is_evaluated_after_the_job_is_gone_and_after_a_copy_home(trip, tmp_path):
    result = trip.run("tabular.yaml")
    assert result.output == str(trip.runs / "tabular")
    local = orchestrator.run(trip.project / "tabular.yaml", in_process=True)
    assert largest_difference(weights(result.output), weights(local.output)) == 0
    shutil.rmtree(trip.laptop)
    for folder in (Path(result.output), tmp_path / "copied"):
        Path(result.output).rename(folder)
        assert evaluate(open_run(folder), None, None, Console(io.StringIO()))["loss"] == pytest.approx(
            local.best["val_loss"]
        )


def test_a_finished_run_is_reported_and_neither_it_nor_a_refused_submission_replaces_its_data(trip):
    first, rows = trip.run("tabular.yaml"), (trip.project / "rows.csv").read_text()
    trip.write({"rows.csv": rows + "99,1\n"})
    assert trip.run("tabular.yaml") == first
    assert f"Changed since this run finished: {trip.project}/rows.csv" in trip.log.getvalue()
    with pytest.raises(InputError, match=r"optimizer.lr: 0.001 there, 0.5 here"):
        trip.run("tabular.yaml", "optimizer.lr=0.5")
    assert trip.there("rows.csv").read_text() == rows
    trip.run("tabular.yaml", restart=True)
    assert trip.there("rows.csv").read_text() == rows + "99,1\n"


def test_a_submitted_run_is_extended_to_the_weights_of_a_longer_one(trip):
    trip.run("own.yaml")
    extended = trip.run("own.yaml", "training.duration=7 steps", extend=True)
    assert "Resuming from the checkpoint at step 4" in trip.log.getvalue()
    longer = trip.run("own.yaml", "training.duration=7 steps", "output=runs/longer")
    assert largest_difference(weights(extended.output), weights(longer.output)) == 0


@pytest.mark.parametrize("path", ["numbers.txt", "../elsewhere/n.txt", "{laptop}/elsewhere/n.txt"])
def test_an_own_task_finds_the_file_in_its_options_and_its_packaged_optimizer(trip, path):
    trip.write({"../elsewhere/n.txt": "1 2 3", "steps/__init__.py": "", "steps/plain.py": OPTIMIZER})
    overrides = [f"task.options.path={path.format(laptop=trip.laptop)}", "optimizer.name=steps.plain:Plain"]
    assert trip.run("own.yaml", *overrides, "task.options.separator=/").examples == 4 * 3
    assert not [name for name in trip.sent if name.startswith("../..")]


def test_a_package_that_only_this_python_finds_travels_without_its_neighbours(trip, monkeypatch):
    trip.write({"../src/far_away/__init__.py": OPTIMIZER, "../src/private.txt": ""})
    monkeypatch.syspath_prepend(trip.laptop / "src")
    assert trip.run("tabular.yaml", "optimizer.name=far_away:Plain").is_finished
    assert trip.sent == {"rows.csv", "../src/far_away/__init__.py"}


def test_hidden_files_environments_and_runs_stay_and_a_large_folder_stays_whole(trip):
    trip.write({".env": "KEY=1", ".gitignore": "*", "env/pyvenv.cfg": "", "env/x.py": "", "small/a/b.txt": ""})
    trip.write({"runs/old/code/config-as-run.yaml": "", "big/tiny.txt": "", "big/huge.bin": LARGE})
    (trip.project / "small/loop").symlink_to(trip.project / "small")
    assert trip.pack("own.yaml").left_behind == {trip.project / "big": "too large"}
    assert trip.sent == {"task.py", "numbers.txt", "own.yaml", "rows.csv", "tabular.yaml", "small/a/b.txt"}


def test_a_glob_a_local_model_and_the_choices_of_a_search_travel(trip):
    trip.write({"parts/a.txt": "", "parts/b.txt": "", "parts/c.bin": LARGE, "one/tokenizer.json": ""})
    trip.write({"two/tokenizer.json": "", "two/.git/pack": LARGE})
    overrides = ["task.name=language-model", "data={train: 'parts/*.txt'}", "task.options.tokenizer=one"]
    space = "tune.space={task.options.tokenizer: {choice: [byte, two]}}"
    values = trip.pack("tabular.yaml", *overrides, space, tune=True).values
    assert trip.sent == {"parts/a.txt", "parts/b.txt", "one/tokenizer.json", "two/tokenizer.json"}
    assert values["data"]["train"] == str(trip.there("parts/*.txt"))
    assert values["tune"]["space"]["task.options.tokenizer"]["choice"] == ["byte", str(trip.there("two"))]


def test_init_from_means_the_local_run_or_the_submitted_one_and_never_guesses_between_them(trip):
    local = orchestrator.run(trip.project / "tabular.yaml", {"output": trip.project / "runs/here"}, in_process=True)
    there = trip.run("tabular.yaml", "output=runs/there", "training.seed=1")
    for name, origin in (("here", local), ("there", there)):
        frozen = trip.run("tabular.yaml", f"task.init_from=runs/{name}", "optimizer.lr=0", f"output=runs/{name}2")
        assert largest_difference(weights(frozen.output), weights(origin.output)) == 0
        assert not [file for file in trip.sent if "checkpoints" in file]
    shutil.copytree(local.output, trip.project / "runs/there")
    with pytest.raises(InputError, match=f"also trained on the cluster. For the cluster's, give {there.output}"):
        trip.pack("tabular.yaml", "task.init_from=runs/there")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["data.train=big.csv"], {}, r"data.train: .*big.csv is too large.*90 MiB.*a URI or a path that all nodes"),
        (["data.train=half.csv", "data.test=more.csv"], {}, r"data.test: .*more.csv is too large"),
        ([], {"include": ["big.csv"]}, r"--include: .*big.csv is too large"),
        (["data.train=row.csv"], {}, r"nothing at .*row.csv, either here or on the cluster.* Did you mean rows.csv"),
        (["task.name=tusk.py:Line"], {}, r"task.name: there is nothing at .* Did you mean task.py"),
    ],
)
def test_what_can_neither_travel_nor_be_found_there_is_refused(trip, arguments, options, message):
    trip.write({"big.csv": LARGE, "half.csv": LARGE // 2, "more.csv": LARGE // 2 + 1})
    with pytest.raises(InputError, match=message):
        trip.pack("tabular.yaml", *arguments, **options)


def test_large_data_that_the_cluster_has_is_read_in_place_and_a_uri_is_left_alone(trip):
    trip.write({"../../shared/big.csv": LARGE})
    values = trip.pack("tabular.yaml", f"data.train={trip.shared}/big.csv", "data.test=s3://b/t.csv").values
    assert (values["data"]["train"], values["data"]["test"]) == (f"{trip.shared}/big.csv", "s3://b/t.csv")
    assert trip.sent == set()


def test_a_shared_project_keeps_its_output_and_a_link_to_its_large_folder_is_never_written_through(trip):
    trip.sees_the_laptop = True
    trip.write({"big/huge.bin": LARGE, "big/n.txt": "1 2"})
    result = trip.run("own.yaml", "task.options.path=big/n.txt", include=["big"])
    assert (result.output, result.examples) == (str(trip.project / "runs/own"), 4 * 2)
    assert trip.there("big").readlink() == trip.project / "big"
    trip.run("own.yaml", "task.options.path=big/n.txt", restart=True)
    assert [file.name for file in trip.there("big").iterdir()] == ["n.txt"]
    assert {file.name for file in (trip.project / "big").iterdir()} == {"huge.bin", "n.txt"}


def test_an_absolute_output_or_one_at_home_is_the_clusters_and_the_laptops_gpu_numbers_are_dropped(trip):
    assert trip.pack("own.yaml", f"output={trip.project}/x").values["output"] == f"{trip.project}/x"
    values = trip.pack("own.yaml", "output=~/x", "resources.gpus=[6,4]").values
    assert values["output"] == f"{trip.home}/x"
    assert (values["resources"]["gpus"], values["resources"]["workers"]) == ("auto", 2)


def test_a_later_submission_removes_what_is_gone_and_keeps_times_and_what_the_task_wrote(trip):
    trip.write({"pictures/cats/1.png": "a", "pictures/dogs/1.png": "b"})
    with trip.arrived("own.yaml") as bundle:
        unpack(bundle)
    trip.there("notes.txt").touch()
    shutil.rmtree(trip.project / "pictures/dogs")
    with trip.arrived("own.yaml") as bundle:
        unpack(bundle)
    assert [folder.name for folder in trip.there("pictures").iterdir()] == ["cats"]
    assert trip.there("notes.txt").exists()
    assert trip.there("rows.csv").stat().st_mtime_ns == (trip.project / "rows.csv").stat().st_mtime_ns


def test_an_error_on_the_cluster_names_the_users_file_and_line(trip):
    trip.write({"tabular.yaml": TABULAR + "evaluation: {monitor: val_rmse}\n"})
    with pytest.raises(InputError, match=r"^tabular.yaml:4: evaluation.monitor"):
        trip.run("tabular.yaml")


def test_a_search_is_carried_out_its_best_config_can_be_submitted_and_another_search_is_refused(trip):
    space = "tune.space={optimizer.lr: {grid: [0.01, 0.1]}}"
    assert trip.run("tabular.yaml", space, tune=True).best_config == str(trip.runs / "tabular/best.yaml")
    shutil.copy(trip.runs / "tabular/best.yaml", trip.project)
    assert (trip.run("best.yaml").output, trip.sent) == (str(trip.runs / "tabular/best"), {"rows.csv"})
    trip.write({"rows.csv": "changed"})
    with pytest.raises(InputError, match="holds a search with other settings"):
        trip.run("tabular.yaml", space, "training.seed=1", tune=True)
    assert trip.there("rows.csv").read_text().startswith("x,y")


def test_likely_secrets_and_what_git_ignores_stay_unless_named_and_all_is_listed(trip):
    secrets = {"id_rsa": "", "prod.env": "", "service-account.json": "", "a-1f.json": "-----BEGIN PRIVATE KEY-----"}
    trip.write(secrets | {"tokenizer.json": "", "local.py": "", "half/a.txt": "", "half/b.tmp": "", "out/x": ""})
    trip.write({".gitignore": "local.py\nnumbers.txt\ntask.py\n*.tmp\nout/\n"})
    subprocess.run(["git", "init", "-q", trip.laptop], check=True)
    trip.pack("own.yaml")
    assert trip.sent == {"task.py", "numbers.txt", "own.yaml", "rows.csv", "tabular.yaml", "tokenizer.json"}
    assert "beside your code: own.yaml, rows.csv, tabular.yaml, tokenizer.json." in trip.said
    assert "(may hold a secret): a-1f.json, id_rsa, prod.env, service-account.json." in trip.said
    assert "(git ignores it, or part of it): half, local.py, out." in trip.said
    trip.pack("own.yaml", include=["prod.env", "half"])
    assert {"prod.env", "half/a.txt", "half/b.tmp"} < trip.sent
    trip.write({"../.gitignore": "project/"})
    trip.pack("own.yaml")
    assert "tokenizer.json" in trip.sent


@pytest.mark.parametrize(("size", "setting"), [(LARGE, "data.train"), (3, "task.options.path")])
@pytest.mark.parametrize("theirs", [{"a.csv": 1}, {"b.csv": 0}, {"a.csv": 0, "b.csv": 0}])
def test_the_clusters_folder_stands_in_only_if_names_and_sizes_agree(trip, monkeypatch, size, setting, theirs):
    monkeypatch.setenv("HOME", str(trip.laptop))
    arguments = ["own.yaml" if size == 3 else "tabular.yaml", f"{setting}=~/data"]
    trip.write({"../data/a.csv": size} | {trip.home / "data" / name: size + more for name, more in theirs.items()})
    with pytest.raises(InputError, match=f"the cluster's {trip.home}/data differs"):
        trip.pack(*arguments)
    if size == 3:
        trip.pack(*arguments, include=["~/data"])
        assert "../data/a.csv" in trip.sent
    shutil.rmtree(trip.home / "data")
    trip.write({trip.home / "data/a.csv": size})
    trip.pack(*arguments)
    assert f"{trip.laptop}/data is not sent; using the cluster's {trip.home}/data." in trip.said


def test_a_later_submission_rewrites_only_what_changed_here(trip):
    with trip.arrived("own.yaml") as bundle:
        unpack(bundle)
    trip.there("rows.csv").write_text("the task's")
    trip.write({"numbers.txt": "4"})
    (trip.project / "rows.csv").touch()
    with trip.arrived("own.yaml") as bundle:
        unpack(bundle)
    assert (trip.there("rows.csv").read_text(), trip.there("numbers.txt").read_text()) == ("the task's", "4")


def test_a_refused_resume_or_restart_leaves_the_inputs_and_a_restart_moves_them_aside(trip):
    output, rows = Path(trip.run("tabular.yaml").output), (trip.project / "rows.csv").read_text()
    (output / "result.json").unlink()
    trip.there("written.txt").touch()
    trip.write({"rows.csv": rows + "99,1\n", "written.txt": "the laptop's"})
    with pytest.raises(InputError, match="changed"):
        trip.run("tabular.yaml", include=["written.txt"])
    assert trip.there("written.txt").read_text() == ""
    with pytest.raises(InputError, match="val_rmse"):
        trip.run("tabular.yaml", "evaluation.monitor=val_rmse", restart=True)
    assert trip.there("rows.csv").read_text() == rows
    assert not list(output.glob("earlier/*"))
    trip.run("tabular.yaml", restart=True)
    [kept] = output.glob(f"earlier/*/submitted-files{trip.project}")
    assert (kept / "rows.csv").read_text() == rows
    assert ((kept / "written.txt").exists(), trip.there("written.txt").exists()) == (True, False)


def test_a_resume_keeps_the_files_that_it_replaces(trip):
    output = Path(trip.run("own.yaml").output)
    trip.write({"rows.csv": "other"})
    trip.run("own.yaml", "training.duration=5 steps", extend=True)
    [kept] = output.glob(f"earlier/*/submitted-files{trip.project}/*")
    assert (kept.read_text()[:3], trip.there("rows.csv").read_text()) == ("x,y", "other")


def test_a_finished_search_is_reported_and_keeps_its_inputs(trip):
    space = "tune.space={optimizer.lr: {grid: [0.01]}}"
    first = trip.run("tabular.yaml", space, tune=True)
    trip.write({"rows.csv": "changed"})
    assert str(trip.run("tabular.yaml", space, tune=True)) == str(first)
    assert f"Changed since this search finished: {trip.project}/rows.csv" in trip.log.getvalue()
    assert trip.there("rows.csv").read_text().startswith("x,y")


def test_a_finished_search_goes_to_a_tracker_that_is_added_later(trip):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    space = "tune.space={optimizer.lr: {grid: [0.01]}}"
    trip.run("tabular.yaml", space, tune=True)
    trip.run("tabular.yaml", space, "tracking={trackers: tensorboard, wait_seconds: 120}", tune=True)
    readers = [EventAccumulator(str(file)).Reload() for file in trip.runs.rglob("events.out.tfevents.*")]
    assert any("val_loss" in reader.Tags()["scalars"] + reader.Tags()["tensors"] for reader in readers)


def test_a_head_without_the_earlier_files_still_tells_what_changed(trip):
    trip.run("own.yaml")
    shutil.rmtree(Path(trip.order.root, trip.project.parts[1]))
    Path(trip.order.root, ".placed.json").unlink()
    trip.write({"task.py": TASK + "# edited"})
    trip.run("own.yaml")
    assert f"Changed since this run finished: {trip.project}/task.py" in trip.log.getvalue()


def test_in_a_bucket_a_file_of_the_same_name_is_another_unless_the_project_moved(trip, monkeypatch):
    def sent(path):
        return load_config(trip.pack("tabular.yaml", f"data.train={path}", "output=s3://b/run").values)[0]

    trip.write({"v1/train.csv": "", "v2/train.csv": ""})
    monkeypatch.setattr(job_entrypoint, "earlier_inputs", lambda _, folder=str(trip.project): Given({}, folder))
    stored, bucket = sent("v1/train.csv"), SimpleNamespace()
    with pytest.raises(InputError, match=r"data.train: .*v1/train.csv there, .*v2/train.csv here"):
        job_entrypoint._check_same_paths(stored, sent("v2/train.csv"), trip.order, bucket)
    trip.project = trip.project.rename(trip.laptop / "moved")
    job_entrypoint._check_same_paths(stored, sent("v1/train.csv"), trip.order, bucket)


def test_a_submission_is_the_same_only_with_the_same_inputs_and_setting(trip):
    def digest(setting=None):
        packed = trip.pack("own.yaml", include=["extra.yaml"])
        return write_bundle(io.BytesIO(), trip.order, packed.values, packed.files, setting)

    trip.write({"extra.yaml": ""})
    digests = [digest(), digest(["HF_TOKEN"])]
    for name in ("numbers.txt", "extra.yaml", "nohup.out"):
        trip.write({name: "4"})
        digests.append(digest())
    assert len(set(digests)) == 4
    assert digests[-1] == digests[-2]


def test_a_worker_that_cannot_make_the_heads_folder_says_what_is_needed(trip, capsys):
    trip.home.write_text("a file")
    with trip.arrived("own.yaml", "output=s3://b/run") as bundle, chdir(bundle), pytest.raises(InputError):
        unpack_here()
    assert "every node must be able to write" in capsys.readouterr().err


def test_a_relative_output_stays_with_the_run_that_exists(trip):
    trip.sees_the_laptop = True
    trip.write({"runs/own/code/config-as-run.yaml": "", trip.runs / "own/other/notes.txt": ""})
    assert trip.pack("own.yaml").values["output"] == str(trip.project / "runs/own")
    trip.write({trip.runs / "own/code/config-as-run.yaml": ""})
    with pytest.raises(InputError, match="has a run in both"):
        trip.pack("own.yaml")
