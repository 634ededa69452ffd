"""Configs for the tasks of stacks.py, and what a plain loop makes of them."""

import torch

from orchestrator.run_context import Context, Scope
from tests.support import plain, stacks
from tests.support.runs import toy, weights

BATCH, STEPS, LR = 10, 7, 0.01  # in micro-batches of 2, a step has 5 of them, and an epoch's last has 9 examples


def stack(output, sharding, does="", task="Stack", options=None, **sections):
    training = {"duration": f"{STEPS} steps", "global_batch_size": BATCH, "micro_batch_size": 2, "clip_grad_norm": 0.5}
    defaults = {
        "training": training | {"sharding": sharding},
        "optimizer": {"name": "adamw", "lr": LR},
        "evaluation": {"every": "2 steps", "keep": "last"},
    }
    merged = {name: defaults.get(name, {}) | sections.get(name, {}) for name in defaults | sections}
    return toy(f"stacks.py:{task}", output, {"does": does} | (options or {}), **merged)


def plain_stack(does="", optimizers=lambda model: [torch.optim.AdamW(model.parameters(), LR)], prepare=None, **options):
    """The model after each step of a loop over whole batches."""
    task = stacks.Stack(does, **options)
    torch.manual_seed(0)
    model, data, states = task.model().double(), task.dataset("train"), []
    if prepare:
        prepare(model)
    built = optimizers(model)
    for step, indices in enumerate(plain.batches(len(data), BATCH, STEPS), 1):
        model.zero_grad()
        with Scope(Context(step, 0, STEPS, 3)):
            loss = task.loss(model, torch.stack([data[index] for index in indices]))
        (loss.total / loss.count).backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).isfinite():
            for optimizer in built:
                optimizer.step()
        with torch.no_grad():
            task.after_step(model, step)
        states.append({name: parameter.detach().clone() for name, parameter in model.named_parameters()})
    return states


def gap(output, expected):
    """The largest difference between the run's model and these parameters, which must be all that it has stored."""
    return plain.largest_difference(weights(output), expected)
