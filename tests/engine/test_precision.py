from collections import UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType

import pytest
import torch
from torch.nn import functional

import orchestrator
from orchestrator.engine.precision import LossScale, Precision, allowing_tf32
from tests.support import plain, toys
from tests.support.plain import largest_difference
from tests.support.runs import toy, weights

CPU = torch.device("cpu")


def plain_autocast(dtype, magnitude=1.0, lr=0.1, steps=6):
    """Return the weights, and whether `GradScaler` skipped a step."""
    torch.manual_seed(0)
    model, (inputs, targets) = toys.Points().model(), toys.points(40, seed=len("train"))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    for rows in plain.batches(40, 8, steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = (model(inputs[rows]) - targets[rows]).square().mean() * magnitude
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict(), scaler.get_scale() < 2**16


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"), [("float32", None), ("bfloat16", torch.bfloat16), ("float16", torch.float16)]
)
def test_each_precision_matches_a_plain_autocast_loop(ranks, tmp_path, name, dtype, as_on_a_gpu):
    config = toy("Points", tmp_path, {"validation": 0, "magnitude": 0.25}, training={"precision": name})
    config["optimizer"]["options"] = {"momentum": 0.9}
    ranks.train(config, 1, as_on_a_gpu=as_on_a_gpu)
    assert weights(tmp_path)["0.weight"].dtype == torch.float32
    assert largest_difference(weights(tmp_path), plain_autocast(dtype, 0.25)[0]) < 1e-6
    assert dtype is None or largest_difference(weights(tmp_path), plain_autocast(None, 0.25)[0]) > 1e-6


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_float16_skips_the_steps_that_grad_scaler_skips_even_across_a_resume(ranks, tmp_path, as_on_a_gpu):
    training = {"precision": "float16", "duration": "14 steps"}
    optimizer = {"lr": 0.001, "options": {"momentum": 0.9}}
    config = toy("Points", tmp_path, {"validation": 0, "magnitude": 64}, training=training, optimizer=optimizer)
    ranks.train(config, 1, stop_after=3, as_on_a_gpu=as_on_a_gpu)
    ranks.train(config, 1, as_on_a_gpu=as_on_a_gpu)
    expected, has_skipped = plain_autocast(torch.float16, magnitude=64, lr=0.001, steps=14)
    assert has_skipped
    assert largest_difference(weights(tmp_path), expected) < 1e-6


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_does_not_depend_on_the_workers(ranks, tmp_path, precision):
    training = {"precision": precision, "micro_batch_size": 2, "duration": "10 steps"}
    for workers in (1, 3):
        ranks.train(toy("Points", tmp_path / str(workers), {"magnitude": 4}, training=training), workers)
    assert largest_difference(weights(tmp_path / "1"), weights(tmp_path / "3")) < 1e-5


def test_float16_gives_up_when_no_scale_helps(ranks, tmp_path):
    training = {"precision": "float16", "duration": "100 steps"}
    result = ranks.train(toy("InfiniteSlope", tmp_path, {"train": [[1, 1]]}, training=training), 1)
    assert (result.status, result.steps) == ("failed", 32)


def test_the_loss_scale_doubles_after_2000_good_steps():
    scale = LossScale(CPU)
    for _ in range(1999):
        scale.update(False)
    assert scale.scale == 2**16
    scale.update(False)
    assert scale.scale == 2**17


def test_floats_are_cast_in_batches_of_any_shape():
    Pair = namedtuple("Pair", "numbers labels")

    @dataclass(frozen=True)
    class Record:
        values: torch.Tensor
        name: str

    floats, integers = torch.ones(2), torch.ones(2, dtype=torch.int64)
    batch = {"pair": Pair(floats, integers), "more": [UserDict(x=floats), Record(floats, "a")]}
    placed = Precision("float64", CPU).place(batch)
    assert (placed["pair"].numbers.dtype, placed["pair"].labels.dtype) == (torch.float64, torch.int64)
    assert isinstance(placed["more"][0], UserDict)
    assert placed["more"][0]["x"].dtype == placed["more"][1].values.dtype == torch.float64
    assert batch["more"][0]["x"].dtype == batch["more"][1].values.dtype == torch.float32


class Tagged(tuple):
    def __new__(cls, x, tag):
        made = super().__new__(cls, (x,))
        made.tag = tag
        return made


class TaggedList(list):
    def __init__(self, x, tag):
        super().__init__([x])
        self.tag = tag


class Attributes(dict):
    def __init__(self, **members):
        super().__init__(members)
        self.__dict__ = self


class Dotted(dict):
    __getattr__ = dict.__getitem__


@dataclass
class Node:
    x: torch.Tensor
    children: list = field(default_factory=list)
    parent: object = None
    unset: int = field(init=False)

    def with_a_child(self):
        self.children.append(Node(self.x, parent=self))
        return self


CONTAINERS = {
    "tuple subclass": (lambda x: Tagged(x, 0), lambda batch: batch[batch.tag]),
    "list subclass": (lambda x: TaggedList(x, 0), lambda batch: batch[batch.tag]),
    "torch's own tuple": (lambda x: x[None].max(0), lambda batch: batch.values),
    "defaultdict": (lambda x: defaultdict(int, {0: x, "no": None, "text": "a"}), lambda batch: batch[batch["absent"]]),
    "keys as attributes": (lambda x: Attributes(x=x), lambda batch: batch.x),
    "attributes as keys": (lambda x: Dotted(x=x), lambda batch: batch.x),
    "read-only": (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "deque": (lambda x: deque([x], maxlen=1), lambda batch: batch[batch.maxlen - 1]),
    "tree with parents": (lambda x: Node(x).with_a_child(), lambda batch: batch.children[0].x),
    "sparse": (lambda x: x.to_sparse(), lambda batch: batch.to_dense()),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged), lambda batch: batch[0]),
}


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_batch_keeps_its_class_and_all_that_it_holds(container, precision):
    wrap, unwrap = CONTAINERS[container]
    batch = wrap(torch.tensor([1.0, 2.0]))
    placed = Precision(precision, CPU).place(batch)
    assert type(placed) is type(batch)
    assert (unwrap(placed).tolist(), unwrap(placed).dtype) == ([1, 2], getattr(torch, precision))


@pytest.mark.parametrize("to", [lambda self, device: None, lambda self, unit, scale: 1], ids=["in place", "unrelated"])
def test_an_object_whose_to_gives_no_batch_is_kept(to):
    batch = type("Own", (), {"to": to})()
    assert Precision("float32", CPU).place(batch) is batch


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, own: x @ own(torch.eye(2)),
        lambda x, own: torch.lstm_cell(x, [own(torch.ones(2, 1))] * 2, x.repeat(2, 1), x.reshape(4, 1))[0],
        lambda x, own: functional.cross_entropy(x, torch.tensor([0, 1]), weight=own(torch.tensor([1.0, 3.0]))),
        lambda x, own: functional.binary_cross_entropy(x, own(torch.eye(2))),
    ],
)
def test_in_float64_a_float32_tensor_that_the_loss_makes_is_promoted(compute):
    x = torch.tensor([[0.1, 0.2], [0.3, 0.4]], dtype=torch.float64)
    with Precision("float64", CPU).autocast():
        promoted = compute(x, torch.Tensor.float)
    assert torch.equal(promoted, compute(x, torch.Tensor.double))


def test_promotion_keeps_writes_in_place_and_random_numbers_and_real_errors():
    expected = torch.randn(20, generator=torch.Generator().manual_seed(1))
    with Precision("float64", CPU).autocast():
        sums = torch.zeros(2)
        sums.index_add_(0, torch.tensor([1, 1]), torch.tensor([2.0, 3.0], dtype=torch.float64))
        assert torch.equal(torch.randn(20, generator=torch.Generator().manual_seed(1)), expected)
        with pytest.raises(RuntimeError, match="shapes"):
            torch.ones(2, 3) @ torch.ones(2, 3, dtype=torch.float64)
    assert sums.tolist() == [0, 5]


@pytest.mark.parametrize(("setting", "seen"), [(True, "True True"), (False, "False False"), (None, "False True")])
def test_tf32_is_set_while_training_and_then_put_back(tmp_path, capsys, setting, seen):
    orchestrator.run(toy("paced.py:SeesTf32", tmp_path, training={"tf32": setting}), in_process=True)
    assert {line for line in capsys.readouterr().out.splitlines() if line.startswith("tf32:")} == {f"tf32: {seen}"}
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


@pytest.mark.parametrize(("setting", "seen"), [(True, "tf32"), (False, "ieee")])
def test_tf32_overrides_a_task_that_has_used_torchs_newer_switches(setting, seen):
    switches = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    with allowing_tf32(True):  # only to put all of them back after this test
        torch.backends.cuda.matmul.allow_tf32 = False
        for switch, precision in zip(switches, before := ["tf32", "ieee", "tf32"], strict=True):
            switch.fp32_precision = precision
        with allowing_tf32(setting):
            assert [switch.fp32_precision for switch in switches] == [seen] * 3
        assert [switch.fp32_precision for switch in switches] == before


@pytest.mark.parametrize("tasks_own", ["high", "medium"])
def test_tf32_leaves_torchs_older_switch_readable(tasks_own):
    with allowing_tf32(True):  # only to put all of them back after this test
        torch.set_float32_matmul_precision(tasks_own)
        for setting, seen in ((True, tasks_own), (False, "highest")):
            with allowing_tf32(setting):
                assert torch.get_float32_matmul_precision() == seen
            assert torch.get_float32_matmul_precision() == tasks_own


@pytest.mark.parametrize(("name", "dtype"), [("float64", torch.complex128), ("bfloat16", torch.complex64)])
def test_a_complex_batch_gets_the_width_of_the_weights(name, dtype):
    placed = Precision(name, CPU).place([torch.tensor(1j, dtype=given) for given in (torch.cfloat, torch.cdouble)])
    assert [(tensor.dtype, tensor.item()) for tensor in placed] == [(dtype, 1j)] * 2
