"""The oracle: a plain PyTorch loop that takes each global batch whole."""

from itertools import count, islice

import torch
from torch.nn.functional import cross_entropy

from orchestrator.data.sampler import make_sampler
from tests.support.toys import NextToken, pad, sentences


def batches(size, batch_size, steps, shuffle=True, seed=0):
    orders = (make_sampler(size, seed, shuffle).indices(epoch, 0, size).tolist() for epoch in count())
    return islice(
        (order[start : start + batch_size] for order in orders for start in range(0, size, batch_size)), steps
    )


def train(model, optimizer, mean_loss, index_batches, clip=None, scheduler=None):
    """Return the loss of each step."""
    losses = []
    for indices in index_batches:
        optimizer.zero_grad()
        loss = mean_loss(indices)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def sentence_loss(model, examples):
    inputs, targets = pad(examples)
    return cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def train_sentences(size, batch_size, steps, optimizer_for, clip=None, shuffle=True, seed=0, **model_options):
    """Return the weights and the losses that `toys.Sentences` should give in float64."""
    torch.manual_seed(seed)
    model, data = NextToken(**model_options).double(), sentences(size, seed=len("train"))
    losses = train(
        model,
        optimizer_for(model.parameters()),
        lambda indices: sentence_loss(model, [data[index] for index in indices]),
        batches(size, batch_size, steps, shuffle, seed),
        clip,
    )
    return model.state_dict(), losses


def largest_difference(first, second):
    assert first.keys() == second.keys()
    assert not any(tensor.isnan().any() for tensor in (*first.values(), *second.values()))
    return max((first[key] - second[key]).nan_to_num(0).abs().max().item() for key in first)


def train_recipe(task, steps=6, batch_size=8, micro_batch_size=None, evaluates_every=None, lr=0.1):
    """Return the weights that a task of recipes.py has at the end, on whole batches unless a micro-batch is given."""
    torch.manual_seed(0)
    model, data = task.model().double(), task.dataset("train")
    optimizers = task.optimizer(model, lr)
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    for step, indices in enumerate(batches(len(data), batch_size, steps), 1):
        for optimizer in optimizers:
            getattr(optimizer, "train", list)()
            optimizer.zero_grad()
        for part in torch.tensor(indices).split(micro_batch_size or batch_size):
            (task.loss(model, task.collate([data[index] for index in part])).total / len(indices)).backward()
        for optimizer in optimizers:
            optimizer.step()
        with torch.no_grad():
            task.after_step(model, step)
            if evaluates_every and step % evaluates_every == 0:
                task.metrics({})
    for optimizer in optimizers:
        getattr(optimizer, "eval", list)()
    return model.state_dict()
