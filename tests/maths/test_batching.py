from fractions import Fraction
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.maths.batching import Batching, Stage, Step, assign_micro_batches, auto_micro_batch_size

sizes = st.integers(1, 70)


@given(sizes, sizes, st.integers(1, 200))
def test_a_budget_ends_at_the_first_step_that_reaches_it(examples, batch_size, budget):
    epoch = [len(range(examples)[start : start + batch_size]) for start in range(0, examples, batch_size)]
    seen = list(accumulate(epoch * 200))
    step = next(number for number, total in enumerate(seen, 1) if total >= budget)
    batching = Batching(examples, batch_size)
    assert (batching.first_step_reaching(budget), batching.examples_after(step)) == (step, seen[step - 1])


@given(sizes, sizes, st.dictionaries(st.integers(1, 300), sizes, max_size=4))
def test_stages_give_the_steps_of_a_walk_through_the_epochs(examples, last_size, size_until):
    batching = Batching(examples, last_size, tuple(Stage(size, until) for until, size in sorted(size_until.items())))
    epoch, start, seen, step_sizes = 0, 0, 0, set()
    assert batching.examples_after(0) == batching.first_step_reaching(0) == 0
    for number in range(1, 320):
        size = next((size for until, size in sorted(size_until.items()) if seen < until), last_size)
        stop = min(start + size, examples)
        assert (batching.step(number), batching.size_at(number)) == (Step(number, epoch, start, stop), size)
        assert batching.first_step_reaching(seen + Fraction(1, 2)) == number
        seen += stop - start
        step_sizes.add(stop - start)
        assert number % 9 != 1 or batching.step_sizes(number) == step_sizes
        assert (batching.examples_after(number), batching.first_step_reaching(seen)) == (seen, number)
        epoch, start = (epoch + 1, 0) if stop == examples else (epoch, stop)


@given(sizes, sizes, st.integers(1, 9))
def test_dealing_neither_drops_nor_repeats_a_position(size, micro_batch_size, workers):
    dealt = sorted(
        item for rank in range(workers) for item in assign_micro_batches(size, micro_batch_size, rank, workers).items()
    )
    assert [position for _, part in dealt for position in range(part.start, part.stop)] == list(range(size))


@given(st.integers(9, 300), st.integers(1, 9))
def test_the_automatic_micro_batch_keeps_every_worker_busy(size, workers):
    assert all(
        assign_micro_batches(size, auto_micro_batch_size(size, workers), rank, workers) for rank in range(workers)
    )
