"""The character model of examples/shakespeare, through the language-model task or as a user's own. Compute shows.

On GPUs it is GPT-2 small with all its 50,257 ids, of which the corpus's characters take the first few. Each worker
then accumulates two micro-batches of 4 × 1,024 tokens, which leaves memory for the other contestants.
"""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from benchmarks.speed.workloads.workload import Workload
from orchestrator.tasks.language_model.model import GPT2
from orchestrator.tasks.language_model.spec import PRESETS
from orchestrator.tasks.language_model.state import Shape

SMALL = {"layers": 4, "heads": 4, "width": 128, "context": 64}
_REPEATS_ON_GPUS = 16  # or an epoch would last seconds


class Gpt(Workload):
    clip_grad_norm = 1.0

    def __init__(self, folder, options, device, workers, shape=SMALL, accumulation=1):
        self.device, self._folder = device, folder
        self.adamw = {"lr": 3e-4, "options": {"betas": (0.9, 0.99), "weight_decay": 0.1}}
        text = options.corpus.read_text(encoding="utf-8")
        if device == "cuda":
            self.title, self._shape, text = "GPT-2 small", PRESETS["small"], text * _REPEATS_ON_GPUS
            self.micro_batch_size, self.global_batch_size = 4, 8 * workers
        else:
            self.title, self._shape = "GPT", shape
            self.micro_batch_size, self.global_batch_size = 6, 6 * max(workers, 2)
        self.global_batch_size *= accumulation
        self.size = self.in_whole_batches((len(text) - 1) // self._shape["context"])
        text = text[: self.size * self._shape["context"] + 1]
        characters, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
        self._vocabulary_size = 50_257 if device == "cuda" else len(characters)
        (folder / "corpus.txt").write_text(text, encoding="utf-8")
        tokens.astype("<u2").tofile(folder / "tokens.bin")

    def config(self):
        if self.device == "cuda":
            file, vocabulary = "tokens.bin", {"vocabulary_size": self._vocabulary_size}
        else:
            file, vocabulary = "corpus.txt", {"tokenizer": "character"}
        return {
            "task": {"name": "language-model", "options": self._shape | vocabulary},
            "data": {"train": str(self._folder / file), "validation": None},
        }

    def model(self):
        return GPT2(Shape(**self._shape), self._vocabulary_size, dropout=0.0)

    def loss(self, model, batch):
        tokens, targets = batch
        return model.summed_loss(tokens, targets) / targets.numel()

    def dataset(self):
        return windows(self._folder / "tokens.bin", self._shape["context"])


class OwnGpt(Gpt):
    """The same model and windows as a user's own task, which may leave parameters unused for all that is known."""

    def config(self):
        task = Path(__file__).resolve().parents[1] / "contestants/own_tasks.py"
        options = {"path": str(self._folder / "tokens.bin"), "vocabulary_size": self._vocabulary_size, **self._shape}
        return {"task": {"name": f"{task}:GptTask", "options": options}}


def windows(path, context):
    tokens = torch.from_numpy(np.fromfile(path, "<u2").astype(np.int64))
    return TensorDataset(tokens[:-1].view(-1, context), tokens[1:].view(-1, context))
