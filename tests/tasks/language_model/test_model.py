import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

from orchestrator.tasks.language_model.model import GPT2
from orchestrator.tasks.language_model.prepare import choose_shape
from orchestrator.tasks.language_model.spec import LanguageModelOptions
from orchestrator.tasks.language_model.state import Shape
from tests.tasks.language_model.corpora import prose, saved, task_on


def pair(width=16, vocabulary=67):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=vocabulary, n_positions=32, n_embd=width, n_layer=2, n_head=2)
    return GPT2(Shape(layers=2, heads=2, width=width, context=32), vocabulary, 0.0), GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    ("preset", "published"),
    [(None, 124_439_808), ("GPT2-Medium", 354_823_168), ("large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_a_preset_has_the_published_number_of_parameters(preset, published):
    shape = choose_shape(LanguageModelOptions(preset=preset), None)
    with torch.device("meta"):
        built = sum(parameter.numel() for parameter in GPT2(shape, 50_257, 0.0).parameters())
    assert built == shape.parameter_count(50_257) == published


def test_every_tensor_starts_as_in_transformers():
    ours, theirs = (model.state_dict() for model in pair(width=128))
    assert list(ours) == list(theirs)
    for key, tensor in ours.items():
        assert tensor.shape == theirs[key].shape
        assert tensor.std().item() == pytest.approx(theirs[key].std().item(), rel=0.05)
        assert tensor.mean().item() == pytest.approx(theirs[key].mean().item(), abs=2e-3)


def test_logits_loss_and_gradients_are_those_of_transformers():
    ours, theirs = (model.double() for model in pair())
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.5)
    ours.load_state_dict(theirs.state_dict())
    tokens, targets = torch.randint(67, (2, 3, 20))
    targets[0, 15:] = -100
    logits = theirs(tokens).logits
    expected = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    loss = ours.summed_loss(tokens, targets)
    (loss + expected).backward()
    gradients = [[parameter.grad for parameter in model.parameters()] for model in (ours, theirs)]
    torch.testing.assert_close([ours(tokens), loss, gradients[0]], [logits, expected, gradients[1]], atol=1e-11, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sixteen_bit_loss_is_summed_in_float32(dtype):
    model, (tokens, targets) = pair()[0], torch.randint(67, (2, 8, 32))
    with torch.autocast("cpu", dtype):
        loss = model.summed_loss(tokens, targets)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(model.summed_loss(tokens, targets).item(), rel=2e-4)


def test_the_loss_compiles_to_one_graph(tmp_path):
    task = task_on(saved(tmp_path / "a.txt", prose()))
    model, batch = task.model(), task.dataset("train").__getitems__([0, 1])
    compiled = torch.compile(task.loss, backend="eager", fullgraph=True)
    assert compiled(model, batch).total == task.loss(model, batch).total


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match=r"33 tokens.*context of 32"):
        pair()[0](torch.zeros(1, 33, dtype=torch.int64))
