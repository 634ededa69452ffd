"""Names the language of a line of text, from JSON Lines shards in a bucket or a folder."""

import io
import json

import torch
from pyarrow import fs
from torch import nn
from torch.nn.functional import cross_entropy

from orchestrator import Loss, ShardedStream, Task

LANGUAGES = ["dutch", "finnish", "italian"]


def open_location(location):
    return fs.FileSystem.from_uri(location) if "://" in location else (fs.LocalFileSystem(), location)


def read(shard):
    filesystem, path = open_location(shard)
    with filesystem.open_input_stream(path) as stream:  # which also unpacks .gz and .zst
        for line in io.TextIOWrapper(stream, "utf-8"):
            row = json.loads(line)
            counts = torch.tensor(list(row["text"].encode())).bincount(minlength=256)
            yield counts / counts.sum(), LANGUAGES.index(row["language"])


class Languages(Task):
    def __init__(self, location):
        self.location = location

    def dataset(self, split):
        filesystem, path = open_location(self.location)
        names = sorted(file.base_name for file in filesystem.get_file_info(fs.FileSelector(path)))
        shards = [f"{self.location}/{name}" for name in names if name.startswith(split)]
        return None if split == "test" else ShardedStream(shards, read)

    def model(self):
        return nn.Linear(256, len(LANGUAGES))

    def loss(self, model, batch):
        letters, language = batch
        logits = model(letters)
        outputs = {"right": logits.argmax(1) == language}
        return Loss(cross_entropy(logits, language, reduction="sum"), len(language), outputs)

    def metrics(self, outputs):
        return {"accuracy": outputs["right"].double().mean()}
