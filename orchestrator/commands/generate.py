"""`generate`: text from a language model's run, printed as it comes."""

import sys

from orchestrator.commands.load import SavedRun
from orchestrator.data.seeding import seed_generators
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import BuiltInTask, Sampling


def generate(run: SavedRun, prompt: str, sampling: Sampling, seed: int) -> str:
    """Return what follows the prompt."""
    task = run.opened.task
    if not isinstance(task, BuiltInTask):
        raise InputError("Only built-in tasks generate text. For your own, use orchestrator.load_model(run).")
    pieces: list[str] = []
    with run.on_a_device("Generating") as (world, precision), precision.autocast():
        seed_generators(seed, world.device)
        for piece in task.generate(run.model, prompt, sampling):
            sys.stdout.write(piece if pieces else prompt + task.after_prompt() + piece)
            sys.stdout.flush()
            pieces.append(piece)
    print("" if pieces else prompt)
    return "".join(pieces)
