"""What the model computes, and which of its parameters train."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.errors import InputError
from orchestrator.tasks.huggingface.model import DENSE_MODEL_TYPES
from tests.tasks.huggingface.tiny import SIZES, chats, completions, config_for, reviews, task_of, whole_batch

CASES = [("gpt2", completions(5)), ("llama", chats(5)), ("bert", reviews(5)), ("gpt2", reviews(5))]
every_case = pytest.mark.parametrize(("base", "rows"), CASES, indirect=["base"])


def saved_with_tokenizer(folder, model, tokenizer_folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("base", "rows"),
    [*CASES, ("llama", [row | {"text": row["text"] + "</s>"} for row in reviews(5)])],
    indirect=["base"],
)
def test_padding_changes_no_rows_loss(tmp_path, base, rows):
    task = task_of(config_for(tmp_path, base, rows))
    model, split = task.model().double().eval(), task.dataset("train")
    assert len(set(task.example_lengths(split))) > 1
    together = task.loss(model, whole_batch(task))
    alone = [task.loss(model, task.collate([split[n]])) for n in range(len(split))]
    assert together.total.item() == pytest.approx(sum(loss.total.item() for loss in alone), abs=1e-12)
    assert together.count == sum(loss.count for loss in alone)


def test_norms_that_transformers_works_out_in_float32_stay_in_float64(tmp_path, llama):
    task = task_of(config_for(tmp_path, llama, completions(2)))
    model, batch = task.model().double().eval(), whole_batch(task)
    loss, weight = task.loss(model, batch).total, model.get_input_embeddings().weight
    (slope,) = torch.autograd.grad(loss, weight)
    weight.data += 1e-10 * slope  # a step that float32 would round away
    change = task.loss(model, batch).total - loss
    assert change.item() == pytest.approx(1e-10 * slope.square().sum().item(), rel=1e-4)


def test_a_model_that_mixes_padding_into_a_row_is_refused(tmp_path, bert):
    config = transformers.FNetConfig(hidden_size=16, num_hidden_layers=2, intermediate_size=24, vocab_size=32)
    folder = saved_with_tokenizer(tmp_path / "fnet", transformers.FNetModel(config), bert)
    with pytest.raises(InputError, match="padding changes"):
        task_of(config_for(tmp_path, folder, reviews())).model()


def test_the_attention_keeps_its_registered_name_and_stays_as_it_is_where_that_is_unknown(tmp_path, gpt2, monkeypatch):
    task = task_of(config_for(tmp_path, gpt2, completions(5)))
    quick = task.model().eval()
    monkeypatch.setattr("orchestrator.tasks.huggingface.attention.uses_sdpa", lambda config: False)
    usual = task.model().eval()
    assert (quick.config._attn_implementation, usual.config._attn_implementation) == ("sdpa_right_padded", "sdpa")
    torch.testing.assert_close(*(task.loss(model, whole_batch(task)).total for model in (quick, usual)))


@every_case
def test_a_training_pass_reads_no_value_on_the_host(tmp_path, base, rows):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) or (
                func is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
            ), func
            return func(*args, **kwargs or {})

    task = task_of(config_for(tmp_path, base, rows, method="lora", activation_checkpointing=True))
    model, batch = task.model(), whole_batch(task)
    with Reads():
        task.loss(model, batch).total.backward()


@every_case
def test_checkpointing_keeps_fewer_activations_and_gives_the_same_gradients(tmp_path, base, rows):
    def gradients_and_kept(checkpointing):
        task, kept = task_of(config_for(tmp_path, base, rows, activation_checkpointing=checkpointing)), []
        torch.manual_seed(0)
        model = task.model().double()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda same: same):
            loss = task.loss(model, whole_batch(task))
        loss.total.backward()
        return [parameter.grad for parameter in model.parameters()], len(kept)

    (plain, all_kept), (checkpointed, few_kept) = gradients_and_kept(False), gradients_and_kept(True)
    assert all(map(torch.equal, plain, checkpointed))
    assert few_kept < all_kept / 2


HEAD = {f"{layer}.{kind}" for layer in ("bert.pooler.dense", "classifier") for kind in ("weight", "bias")}
QUERIES = {f"bert.encoder.layer.{n}.attention.self.query.lora_{x}.default.weight" for n in (0, 1) for x in "AB"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"method": "head"}, HEAD), ({"method": "lora", "lora": {"modules": "query"}}, HEAD | QUERIES)],
)
def test_only_the_head_and_the_named_adapters_train(tmp_path, bert, options, expected):
    task = task_of(config_for(tmp_path, bert, reviews(), **options))
    model = task.model()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained.keys() == expected
    assert f"changes {sum(map(torch.numel, trained.values())):,} of {model.num_parameters():,}" in task.describe()[-1]
    plain_keys = {key.replace(".base_layer", "") for key in model.state_dict() if "lora_" not in key}
    assert plain_keys == AutoModelForSequenceClassification.from_pretrained(bert).state_dict().keys()


def test_norms_and_biases_are_not_decayed(tmp_path, bert):
    task = task_of(config_for(tmp_path, bert, reviews()))
    model = task.model()
    groups = torch.optim.AdamW(task.optimizer(model, 1.0), weight_decay=0.1).param_groups
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert decay[parameter] == (0 if "LayerNorm" in name or name.endswith("bias") else 0.1)


def test_weights_saved_in_bfloat16_load_as_float32(tmp_path, llama):
    task = task_of(config_for(tmp_path, llama, completions()))
    assert {p.dtype for model in (task.model(), task.blank_model()) for p in model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("labels", "classes", "is_kept"),
    [
        (["bad", "good"], ["good", "bad"], True),
        (["cat", "dog"], ["cat", "dog"], False),
        ([10, 9, 2.0], ["2", "9", "10"], False),
    ],
)
def test_a_classifiers_head_is_kept_only_for_its_own_classes(tmp_path, bert, labels, classes, is_kept):
    earlier = AutoModelForSequenceClassification.from_pretrained(bert, id2label={0: "good", 1: "bad"})
    folder = saved_with_tokenizer(tmp_path / "classifier", earlier, bert)
    model = task_of(config_for(tmp_path, folder, reviews(classes=labels))).model()
    assert model.config.id2label == dict(enumerate(classes))
    assert torch.equal(model.classifier.weight[:2], earlier.classifier.weight) == is_kept
    assert torch.equal(model.bert.pooler.dense.weight, earlier.bert.pooler.dense.weight)


@pytest.mark.parametrize("model_type", DENSE_MODEL_TYPES)
def test_a_model_said_to_use_all_its_parameters_does(model_type):
    sizes = SIZES | {"vocab_size": 32, "intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **sizes, bos_token_id=1, eos_token_id=2)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    for auto_class in [AutoModelForSequenceClassification, *([] if is_encoder else [AutoModelForCausalLM])]:
        model = auto_class.from_config(config)
        model(input_ids=torch.tensor([[5, 6, 7]])).logits.sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_model_that_may_skip_parameters_says_so(tmp_path, gpt2):
    config = transformers.OPTConfig(**SIZES, ffn_dim=24, word_embed_proj_dim=16, vocab_size=400, layerdrop=0.5)
    folder = saved_with_tokenizer(tmp_path / "opt", transformers.OPTForCausalLM(config), gpt2)
    assert not task_of(config_for(tmp_path, folder, completions())).uses_all_parameters
    assert task_of(config_for(tmp_path, gpt2, completions())).uses_all_parameters
