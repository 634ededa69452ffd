"""The callback, the strategy and the task of docs/architecture.md, added to a copy of the package as it says."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import plain
from tests.support.runs import ROOT, column, weights

TRAIN_STOP_AND_RESUME = """
import json, sys
from orchestrator.engine import entry
from orchestrator.events import Note
from tests.support.ranks import Ranks

if __name__ == "__main__":
    assert "AllReduce" in vars(entry)
    ranks, notes = Ranks(2), []
    try:
        for stop_after in (3, None):
            ranks.train(json.loads(sys.argv[1]), 2, stop_after)
            notes.append([event.text for event in ranks.events if isinstance(event, Note)])
    finally:
        ranks.close()
    print(json.dumps(notes))
"""


def apply_examples(checkout):
    page = (ROOT / "docs/architecture.md").read_text()
    for language, name, text in re.findall(r"```(python|diff)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            (checkout / name).write_text(text)
            continue
        for hunk in text.split("...\n"):
            old, new = (re.sub(r"(?m)^.", "", re.sub(rf"(?m)^\{other}.*\n", "", hunk)) for other in "+-")
            source = (checkout / name).read_text()
            assert source.count(old) == 1
            (checkout / name).write_text(source.replace(old, new))


def test_the_three_examples_together_give_a_plain_loops_weights_and_spikes_across_a_resume(tmp_path):
    shutil.copytree(ROOT / "orchestrator", tmp_path / "orchestrator")
    apply_examples(tmp_path)
    table = np.random.default_rng(0).integers(-9, 10, (28, 3)) / 8
    table[12:16, 2] *= 20  # so the first step after the resume is a spike, to a callback that has kept its state
    np.savetxt(tmp_path / "table.csv", table, "%g", ",", header="a,b,y", comments="")
    training = {"duration": "1 epoch", "global_batch_size": 4, "micro_batch_size": 1, "shuffle": False}
    config = {
        "task": {"name": "linear", "options": {"bias": False}},
        "data": {"train": str(tmp_path / "table.csv"), "target": "y"},
        "training": training | {"precision": "float64", "log_every": "1 step"},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "output": str(tmp_path / "run"),
    }
    (tmp_path / "train.py").write_text(TRAIN_STOP_AND_RESUME)
    command = [sys.executable, tmp_path / "train.py", json.dumps(config)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    torch.manual_seed(0)
    model, values = torch.nn.Linear(2, 1, bias=False).double(), torch.from_numpy(table)
    losses = plain.train(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        lambda rows: torch.nn.functional.mse_loss(model(values[rows, :2]), values[rows, 2:]),
        plain.batches(28, 4, 7, shuffle=False),
    )
    assert plain.largest_difference(weights(tmp_path / "run"), model.state_dict()) < 1e-12
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, abs=1e-12)
    before, after = (list(map(int, re.findall(r"spiked at step (\d+)", str(one)))) for one in json.loads(done.stdout))
    assert before + after == [step for step in range(2, 8) if losses[step - 1] > 2 * min(losses[: step - 1])]
    assert after[0] == 4
