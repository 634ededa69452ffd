"""The MLP and the GPT as a user's own tasks."""

from torch.nn.functional import cross_entropy

from benchmarks.speed.workloads.gpt import windows
from benchmarks.speed.workloads.mlp import examples, network
from orchestrator import Loss, Task
from orchestrator.tasks.language_model.model import GPT2
from orchestrator.tasks.language_model.state import Shape


class MlpTask(Task):
    def __init__(self, path):
        self.path = path

    def model(self):
        return network()

    def dataset(self, split):
        return examples(self.path) if split == "train" else None

    def loss(self, model, batch):
        inputs, labels = batch
        return Loss(cross_entropy(model(inputs), labels, reduction="sum"), len(labels))


class GptTask(Task):
    def __init__(self, path, vocabulary_size, **shape):
        self.path, self.vocabulary_size, self.shape = path, vocabulary_size, shape

    def model(self):
        return GPT2(Shape(**self.shape), self.vocabulary_size, dropout=0.0)

    def dataset(self, split):
        return windows(self.path, self.shape["context"]) if split == "train" else None

    def loss(self, model, batch):
        tokens, targets = batch
        return Loss(model.summed_loss(tokens, targets), targets.numel())
