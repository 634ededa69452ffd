"""The task as a notebook or a script defined it, with all that it uses from there. Format version 1."""

import orchestrator
import os
import signal
import torch
import torch.nn
from torch.utils.data import TensorDataset
from main_values import stored as _stored


WIDTH = 4


earlier = _stored('earlier', globals())


inputs = _stored('inputs', globals())


teacher = _stored('teacher', globals())


class Student(orchestrator.Task):
    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(inputs.shape[1], WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 2))

    def dataset(self, split):
        with torch.no_grad():
            targets = teacher(inputs, torch.ones(11, len(teacher.embeddings), dtype=torch.int64))
        return None if split == "test" else TensorDataset(inputs, targets * earlier.global_batch_size)

    def loss(self, model, batch):
        return orchestrator.Loss((model(batch[0]) - batch[1]).square().sum(), len(batch[1]))

    def after_step(self, model, step):
        if step == 4 and "INTERRUPT" in os.environ:
            os.kill(os.getpid(), signal.SIGINT)
