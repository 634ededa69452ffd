"""What a user reads on the console by default, and what is kept for the log and `--verbose`."""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.formatting import command_line, short_paths

NOT_FOR_ONE_WORKER = ("8 workers", "gloo", "master", "BatchNorm", "micro-batch", "rank 0", "peak memory")
BRIEFLY = ["--in-process", "resources.gpus=none", "training.duration=4 steps"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, "")  # so that it is put back after a command has set it


def printed(*arguments):
    done = CliRunner().invoke(main, arguments)
    assert done.exit_code == 0, done.output
    return done.output


def joined(text):
    return " ".join(text.split())


@pytest.mark.parametrize("task", ["tabular", "images", "language-model", "huggingface", "own"])
def test_a_first_run_starts_in_eight_lines_and_ends_with_a_command_that_works(task):
    printed("init", "my project", "--task", task)
    shown = printed("run", "my project/config.yaml", *BRIEFLY)
    start = shown.partition("\nstep ")[0].splitlines()
    assert len(start) <= 8 and max(map(len, start)) <= 100, shown
    assert "4 steps" in shown and not [word for word in NOT_FOR_ONE_WORKER if word in shown]

    logged = Path("my project/runs/first/train.log").read_text()
    assert all(word in logged for word in ("8 workers", "rank 0", "peak memory"))
    words = shlex.split(shown.splitlines()[-1])
    assert "report.html" in printed(*words[words.index("orchestrator") + 1 :])


def test_verbose_prints_every_line_of_the_log():
    printed("init", "p", "--task", "own")
    shown = printed("run", "p/config.yaml", *BRIEFLY, "--verbose")
    assert shown.splitlines() == [line[21:] for line in Path("p/runs/first/train.log").read_text().splitlines()]


def test_run_says_only_what_init_has_not_said_about_the_data():
    rows = [f"{row % 17},5;{'ab'[row % 2]};{'yes' if row % 3 else 'no'}" for row in range(90)]
    Path("t.csv").write_text("\n".join(["price;plan;churned", *rows]))
    assert "decimal comma" in printed("init", "p", "--data", "t.csv", "--target", "churned")

    same = joined(printed("run", "p/config.yaml", *BRIEFLY))
    assert "p/data-summary.txt" in same and "decimal comma" not in same and "price" not in same
    other = joined(printed("run", "p/config.yaml", *BRIEFLY, "--restart", "task.options.categorical=[price]"))
    assert "price" in other and "decimal comma" not in other
    assert "decimal comma" in joined(printed("run", "p/config.yaml", *BRIEFLY, "output=elsewhere"))


def test_paths_are_shortened_only_where_a_shell_reads_them_alike(tmp_path, monkeypatch):
    assert short_paths(f"in {tmp_path}/a and /x{tmp_path}/b") == f"in a and /x{tmp_path}/b"
    assert shlex.split(command_line(tmp_path / "a b", tmp_path / "-r"))[-2:] == ["a b", f"{tmp_path}/-r"]
    monkeypatch.chdir("/")
    assert short_paths("s3://bucket/run /data/run") == "s3://bucket/run /data/run"
