import math
import re

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.planning.schedule import Schedule
from tests.support.runs import job_for, toy

# Of 1,600 examples: 40 steps of 4, 30 of 16, and 15 of 64.
STAGES = [{"size": 4, "until": "160 examples"}, {"size": 16, "until": "40%"}, {"size": 64}]


@pytest.fixture
def config(tmp_path):
    def config(stages=STAGES, task="Points", duration="1 epoch", **sections):
        training = {"duration": duration, "global_batch_size": stages}
        return toy(task, tmp_path / "run", {"size": 1600}, training=training, **sections)

    return config


def words(plan):
    return " ".join(str(plan).split())


def test_the_plan_gives_each_stage_its_steps_size_and_rate(config):
    plan = orchestrator.plan(config(resources={"workers": 2}))
    assert (plan.global_batch_size, plan.lr, plan.total_steps, plan.micro_batch_size) == (64, 0.1, 85, 2)
    for stage in (r"1 to 40\D+160\D+0.00625\D+4 = 2", r"41 to 70\D+640\D+0.025", r"71 to 85\D+1,600\D+0.1\."):
        assert re.search(stage, words(plan))
    assert "64 = 2 workers × accumulation 16 × micro-batch 2" in words(plan)
    assert re.search(r"linear rule.* sgd.* optimizer\.scale_lr\.rule", words(plan))
    assert plan.warnings == []


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [
        ({"name": "adamw"}, [0.025, 0.05, 0.1]),
        ({"scale_lr": {"from_batch_size": 16}}, [0.025, 0.1, 0.4]),
        ({"scale_lr": {"rule": "sqrt", "from_batch_size": 4}}, [0.1, 0.2, 0.4]),
        ({"scale_lr": {"rule": "none"}}, [0.1, 0.1, 0.1]),
        ({"scale_lr": {"rule": "none", "from_batch_size": 4}}, [0.1, 0.1, 0.1]),
    ],
)
def test_each_stages_rate_follows_the_rule(config, optimizer, rates):
    plan = orchestrator.plan(config(optimizer=optimizer))
    assert [stage.lr for stage in plan.stages] == pytest.approx(rates)
    assert plan.lr == pytest.approx(rates[-1])


def test_sizes_and_ends_may_be_in_tokens_or_epochs(config):
    stages = [{"size": "64 tokens", "until": "2560 tokens"}, {"size": 16, "until": "0.4 epochs"}, {"size": "1k tokens"}]
    plan = orchestrator.plan(config(stages, "FixedLength"))
    assert [(stage.global_batch_size, stage.steps) for stage in plan.stages] == [(4, 40), (16, 30), (62, 16)]
    assert "up to 2,560 tokens" in words(plan)


@pytest.mark.parametrize(
    ("optimizer", "warmup_steps", "decay_steps"),
    [
        ({"warmup": "20%"}, 50, 5),
        ({"warmup": "7 steps", "decay": "9 steps"}, 7, 9),
        ({"decay": "961 examples"}, 0, 16),
        ({"decay": "0.6 epochs"}, 0, 15),
    ],
)
def test_percentages_are_of_the_examples_and_a_decay_counts_from_the_end(config, optimizer, warmup_steps, decay_steps):
    plan = orchestrator.plan(config(optimizer={"schedule": "wsd"} | optimizer))
    assert (plan.warmup_steps, plan.decay_steps) == (warmup_steps, decay_steps)


def test_an_interval_given_as_a_percentage_goes_by_examples(config):
    job = job_for(config(evaluation={"every": "20%"}), 1)
    schedule = Schedule(job.config, job.plan)
    assert [step for step in range(1, 86) if schedule.evaluates_at(step)] == [50, 70, 75, 80, 85]


def test_a_run_of_a_trillion_steps_is_planned_without_walking_through_it(config):
    plan = orchestrator.plan(config([{"size": 1, "until": "50%"}, {"size": 7}], duration="2B epochs"))
    assert plan.total_steps == 10**9 * (1600 + math.ceil(1600 / 7))


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"training.duration": "200 examples", "training.global_batch_size": [STAGES[0], STAGES[2]]}, None),
        (
            {"training.duration": "160 examples", "training.global_batch_size": [STAGES[0], STAGES[2]]},
            "Stage 2 .*never reached.* 160 examples",
        ),
        (
            {"training.global_batch_size": [{"size": 32, "until": "1%"}, {"size": 8, "until": "2%"}, {"size": 64}]},
            "Stage 2 .*never reached.* earlier stage",
        ),
        ({"training.micro_batch_size": 4, "resources.workers": 2}, "smallest stage .* 1 of 2"),
        ({"training.global_batch_size": [STAGES[0], {"size": 256}]}, "256 to 4 .*beyond"),
        ({"optimizer.schedule": "wsd", "optimizer.decay": "1608 examples"}, "85 .*decay.* 87"),
    ],
)
def test_the_plan_warns_of_stages_that_will_not_do_as_meant(config, changes, warning):
    warnings = orchestrator.plan(config(), changes).warnings
    assert [bool(warning and re.search(warning, one)) for one in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"duration": "400 examples"}, r"stage 2 .*40% \(160 examples\).* stage 1"),
        ({"duration": "100 steps"}, "40% .*training.duration"),
        ({"stages": [{"size": 4, "until": "1k tokens"}, {"size": 8}]}, ".*tokens_per_example"),
        ({"stages": [{"size": "4 tokens", "until": "5%"}, {"size": 8}]}, ".*tokens_per_example"),
        (
            {"stages": [{"size": 4, "until": "1 epoch"}, {"size": 8}], "task": "Streamed", "duration": "9 steps"},
            ".*__len__",
        ),
    ],
)
def test_stages_that_the_run_cannot_place_are_refused(config, changes, problem):
    with pytest.raises(InputError, match=f"training.global_batch_size: {problem}"):
        orchestrator.plan(config(**changes))
