"""`evaluate`: the saved model's figures, on a split of the run's own data or on other data."""

from orchestrator.commands.load import SavedRun
from orchestrator.data.examples import Examples
from orchestrator.engine.evaluation import Evaluator
from orchestrator.engine.micro_batches import feed_for
from orchestrator.errors import InputError
from orchestrator.reporting.console import Console
from orchestrator.reporting.reporter import describe_figures
from orchestrator.words import counted


def evaluate(run: SavedRun, location: str | None, split: str | None, console: Console) -> dict[str, float]:
    task, training = run.opened.task, run.config.training
    with run.on_a_device("Evaluating") as (world, precision):
        name, examples = (location, run.opened.examples_at(location)) if location else _own_split(run, split)
        if not examples:
            raise InputError(f"{name} has no examples.")
        feed = feed_for(task, training, world)
        figures = Evaluator(task, run.model, run.batch_size, training.seed, precision, feed, world).evaluate(examples)
    console.say(f"On {name}, {counted(len(examples), 'example')}: {describe_figures(figures)}")
    return {"examples": len(examples)} | figures


def _own_split(run: SavedRun, split: str | None) -> tuple[str, Examples]:
    wanted = [split] if split else ["validation", "test"]
    for name in wanted:
        try:
            examples = run.opened.examples(name)
        except InputError as error:
            raise InputError(f"{error}\nThat is the run's own data. To evaluate on other data, give --data.") from None
        if examples and examples.is_endless:
            raise InputError(f"The {name} split is a stream with no end. Choose another, or give --data.")
        if examples:
            return f"the {name} split", examples
    raise InputError(f"This run has no {' or '.join(wanted)} data. Give --data PATH, or another --split.")
