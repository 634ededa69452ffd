"""Any task gets a plain loop's weights, on any workers and across a resume, or is told the cause."""

import tempfile

from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator import InputError
from tests.support import plain
from tests.support.recipes import BATCHES, HOOKS, LAYERS, OPTIMIZERS, Recipe
from tests.support.runs import last_weights, recipe

# The parts that may give other weights, and the words that must then be said. No other part has an excuse.
CAUSES = {
    "dropout": "(by layer)",
    "batch norm": "the layer layer",
    "cumulative norm": "the layer layer",
    "spectral norm": "layer.parametrizations.weight.0._u",
    "codebook": "layer.codes",
    "observer": "layer.largest",
    "bounded": "layer.weight",
    "clipping": "clips",
    "step on self": "self.step",
    "counter": "self.calls",
    "in-batch": "other examples in its micro-batch",
    "scheduler": "MultiStepLR",
    "metrics shrinks": "last.bias",
    "sharded": "optimizer",
}
HARMLESS = {
    "layer": st.sampled_from([name for name in LAYERS if name not in CAUSES]),
    "batch": st.sampled_from(list(BATCHES)),
    "hook": st.sampled_from([name for name in HOOKS if name not in CAUSES]),
    "optimizer": st.sampled_from([name for name in OPTIMIZERS if name not in CAUSES]),
}
ANY = HARMLESS | {
    "layer": st.sampled_from(list(LAYERS)),
    "hook": st.sampled_from(HOOKS),
    "optimizer": st.sampled_from(list(OPTIMIZERS)),
}


def with_each_cause_alone(test):
    for key, menu in {"layer": LAYERS, "hook": HOOKS, "optimizer": OPTIMIZERS}.items():
        for name in filter(CAUSES.__contains__, menu):
            test = example(parts={key: name}, workers=2, resumed_on=(2, 3), stop_after=3, as_on_a_gpu=False)(test)
    return test


@with_each_cause_alone
@settings(max_examples=12)
@given(
    parts=st.fixed_dictionaries(HARMLESS) | st.fixed_dictionaries(ANY),
    workers=st.integers(2, 3),
    resumed_on=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stop_after=st.integers(1, 4),
    as_on_a_gpu=st.booleans(),
)
def test_a_task_gets_the_plain_loops_weights_or_is_told_why_not(
    ranks, parts, workers, resumed_on, stop_after, as_on_a_gpu
):
    expected = plain.train_recipe(Recipe(**parts), evaluates_every=2)
    causes = [CAUSES[name] for name in parts.values() if name in CAUSES]
    for starts in ([(1, None)], [(workers, None)], [(resumed_on[0], stop_after), (resumed_on[1], None)]):
        with tempfile.TemporaryDirectory() as output:
            said, is_same = "", False
            try:
                for count, stop in starts:
                    ranks.train(recipe(output, evaluation={"every": "2 steps"}, **parts), count, stop, as_on_a_gpu)
                    said += ranks.notes
                saved = last_weights(output)
                saved |= {"layer.2.weight": saved["layer.0.weight"]} if parts.get("layer") == "tied" else {}
                is_same = plain.largest_difference(saved, expected) < 1e-10
            except InputError as refusal:
                said = str(refusal)
            assert is_same or any(cause in said for cause in causes), (starts, said)
            assert causes or "Warning" not in said
