import gzip
import json
import runpy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from orchestrator.config.loading import load_config
from tests.support import plain
from tests.support.runs import ROOT, column
from tests.support.streamed import interleaved

EXAMPLE = ROOT / "examples/stream"


def test_the_example_streams_shards_from_a_bucket_through_loader_processes_and_a_resume(s3, ranks, tmp_path):
    runpy.run_path(str(EXAMPLE / "prepare.py"))["write_shards"](str(tmp_path / "text"), 4, 2, most_rows=30)
    location = s3.upload(tmp_path / "text", s3.new_prefix())
    settings = {"task.options.location": location, "output": str(tmp_path / "run"), "optimizer.name": "sgd"}
    training = {"duration": "4 steps", "global_batch_size": 16, "log_every": "1 step", "shuffle": False}
    settings |= {f"training.{key}": value for key, value in (training | {"loader_processes": 1}).items()}
    result = ranks.train_in_parts(load_config(EXAMPLE / "config.yaml", settings)[0].model_dump(), 3, 2)

    def examples(split):
        files = sorted((tmp_path / "text").glob(f"{split}-*"))
        for row in map(json.loads, interleaved([gzip.decompress(one.read_bytes()).splitlines() for one in files], 1)):
            text = row["text"].encode()
            fractions = torch.tensor([text.count(byte) / len(text) for byte in range(256)])
            yield fractions, ["dutch", "finnish", "italian"].index(row["language"])

    def loss(rows):
        letters, language = default_collate(rows)
        return cross_entropy(model(letters), language)

    torch.manual_seed(0)
    model, rows = torch.nn.Linear(256, 3), list(examples("train")) * 2
    batches = [rows[start : start + 16] for start in range(0, 64, 16)]
    losses = plain.train(model, torch.optim.SGD(model.parameters(), 0.1), loss, batches)
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, abs=1e-6)
    assert result.final["val_loss"] == pytest.approx(loss(list(examples("validation"))).item(), abs=1e-6)
