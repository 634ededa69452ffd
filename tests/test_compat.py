"""Each private name of torch is there and does what we take it to, and its absence breaks nothing."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from orchestrator import compat


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def test_the_compiler_is_found_and_need_not_be(monkeypatch):
    assert importlib.util.find_spec(compat.COMPILER)
    monkeypatch.setattr(compat, "COMPILER", "torch._renamed")
    compat.import_compiler()


@pytest.mark.parametrize("name", [name for name in compat.COMPILER_FILES if name.startswith("torch/")])
def test_each_of_the_compilers_files_exists(name):
    assert (Path(torch.__file__).parents[1] / name).is_file()


def test_tensors_are_found_at_any_depth():
    first, second = torch.ones(1), torch.ones(2)
    tree = {"a": [first, "text"], "b": (1, {"c": second})}
    assert (
        [*map(id, compat.tensors_in(tree))]
        == [*map(id, compat.tensors_by_path(tree).values())]
        == [id(first), id(second)]
    )


@pytest.mark.parametrize("is_missing", [False, True])
def test_the_foreach_kernels_divide_and_take_norms(monkeypatch, is_missing):
    for name in ("_foreach_div_", "_foreach_norm"):
        assert hasattr(torch, name)
        if is_missing:
            monkeypatch.delattr(torch, name)
    compat.divide_all(tensors := [torch.tensor([6.0, 8.0]), torch.tensor([-2.0])], torch.tensor(2.0))
    assert [tensor.tolist() for tensor in tensors] == [[3, 4], [-1]]
    assert [norm.item() for norm in compat.norms(tensors)] == [5, 1]


def test_ddp_is_told_not_to_wait_for_a_parameter(process_group):
    model = torch.nn.Linear(1, 1)
    ddp = DistributedDataParallel(model)
    ddp(torch.ones(1))
    compat.mark_ready(ddp, 0)
    model.bias.sum().backward()
    assert compat.is_reduction_finished(ddp) and (model.weight.grad.item(), model.bias.grad.item()) == (0, 1)


def test_too_many_shapes_raise_an_error_that_is_recognised():
    doubled = torch.compile(lambda x: 2 * x, backend="eager")
    with compat.compiling_for_each_shape(), pytest.raises(check=compat.is_recompile_limit):
        for size in range(2, 20):
            doubled(torch.ones(size))


def test_ddp_says_that_it_waits_for_an_unused_parameter(process_group, monkeypatch):
    model = torch.nn.Linear(1, 1)
    model.unused = torch.nn.Parameter(torch.ones(1))
    ddp = DistributedDataParallel(model)
    assert compat.is_reduction_finished(ddp)
    ddp(torch.ones(1)).backward()
    assert not compat.is_reduction_finished(ddp)
    monkeypatch.delattr(DistributedDataParallel, "_check_reducer_finalized")
    assert compat.is_reduction_finished(ddp)


def test_a_queued_call_comes_after_all_gradients(monkeypatch):
    leaf, seen = torch.ones(1, requires_grad=True), []
    (doubled := 2 * leaf).register_hook(lambda _: compat.call_when_backward_ends(lambda: seen.append(leaf.grad.item())))
    doubled.backward()
    assert seen == [2]
    monkeypatch.delattr(torch.autograd.Variable, "_execution_engine")
    compat.call_when_backward_ends(seen.clear)
    assert seen == [2]


@pytest.mark.parametrize(("reduction", "expected"), [("mean", True), ("sum", False)])
def test_a_losss_reduction_is_read_from_its_graph(reduction, expected):
    loss = functional.mse_loss(torch.ones(2, requires_grad=True), torch.zeros(2), reduction=reduction)
    assert compat.reduces_by_mean(loss.grad_fn) == expected
    assert not compat.reduces_by_mean(object())


def test_collectives_are_counted(process_group, monkeypatch):
    before = compat.collectives_entered()
    dist.all_reduce(torch.ones(1))
    assert compat.collectives_entered() == before + 1
    monkeypatch.delattr(dist.ProcessGroup, "_get_sequence_number_for_group")
    assert compat.collectives_entered() == 0


def test_a_tree_keeps_its_nesting_without_its_values_and_on_the_cpu():
    tree = {"a": [torch.ones(3), 7]}
    assert compat.leaves_by_path(compat.on_cpu(tree)) == {"['a'][0]": tree["a"][0], "['a'][1]": 7}
    emptied, number = compat.without_values(tree)["a"]
    assert (emptied.numel(), number) == (0, 7)


def test_a_write_in_place_raises_the_version_and_a_read_does_not():
    before = compat.version_of(tensor := torch.ones(1))
    tensor.mul(1)
    assert compat.version_of(tensor) == before
    assert compat.version_of(tensor.mul_(1)) > before
    with torch.inference_mode():
        assert compat.version_of(torch.ones(1)) == 0


@pytest.mark.parametrize("is_missing", [False, True])
def test_the_foreach_kernel_copies(monkeypatch, is_missing):
    assert hasattr(torch, "_foreach_copy_")
    if is_missing:
        monkeypatch.delattr(torch, "_foreach_copy_")
    compat.copy_all(targets := [torch.zeros(2), torch.zeros(())], [torch.ones(2), torch.tensor(5.0)])
    assert [target.tolist() for target in targets] == [[1, 1], 5]


def test_each_backward_pass_has_one_number(monkeypatch):
    leaf, seen = torch.ones(1, requires_grad=True), []
    for tensor in (leaf, shifted := leaf + 1):
        tensor.register_hook(lambda _: seen.append(compat.backward_pass_id()))
    shifted.backward(retain_graph=True)
    shifted.backward()
    assert seen[0] == seen[1] != seen[2] == seen[3]
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    assert compat.backward_pass_id() == 0


def test_a_collective_goes_to_the_group_that_stands_in_for_the_world(process_group):
    group = dist.new_group([0])
    before = compat.collectives_entered()
    with compat.as_default_group(group):
        dist.all_reduce(torch.ones(1))
        assert compat.collectives_entered() == 1
    assert compat.collectives_entered() == before


def test_hooks_on_a_gradient_and_on_a_step_are_seen():
    first, second = (torch.nn.Parameter(torch.ones(1)) for _ in range(2))
    optimizer = torch.optim.SGD([first])
    assert not (compat.has_gradient_hooks(first) or compat.has_step_hooks(optimizer))
    (
        first.register_hook(print),
        second.register_post_accumulate_grad_hook(print),
        optimizer.register_step_pre_hook(print),
    )
    assert compat.has_gradient_hooks(first) and compat.has_gradient_hooks(second) and compat.has_step_hooks(optimizer)


def test_an_operation_says_what_it_writes_and_whether_it_makes_a_tensor():
    aten, (target, other) = torch.ops.aten, torch.ones(2, 1)
    assert compat.written_by(aten.add_.Tensor, (target, other), {})[0] is target
    assert compat.written_by(aten.add.out, (other, other), {"out": target})[0] is target
    assert compat.written_by(aten.add.Tensor, (target, other), {}) == []
    assert [compat.returns_an_input(one) for one in (aten.view.default, aten.add.Tensor)] == [True, False]


def test_a_fake_tensor_has_a_size_and_takes_no_memory():
    with compat.fake_tensor_mode():
        assert torch.ones(1 << 40).mul(2).untyped_storage().nbytes() == 4 << 40
