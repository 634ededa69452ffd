"""Each objective follows TRL's or HF Trainer's loss, and gives the same weights however it is run."""

import math
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import orchestrator
from orchestrator.errors import InputError
from tests.support import plain
from tests.support.runs import column, weights
from tests.tasks.huggingface.tiny import (
    chat,
    chat_preferences,
    chats,
    completions,
    config_for,
    preferences,
    save_like,
    sentence,
    task_of,
    whole_batch,
)

STEPS, BATCH, LR = 4, 4, 3e-3
NO_DROPOUT = {"attention_dropout": 0.0}
# With the markers that TRL needs, and that are not used here.
WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}{{ '<|turn|>assistant\\n' if add_generation_prompt }}"
)


def tool_chats(count):
    def messages(number):
        call = {"type": "function", "function": {"name": "f", "arguments": {"a": number}}}
        calling = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "mat"}]
        asked, answer = chat(sentence(number, 3), sentence(-number, 3))
        return [asked, *calling * (number % 2), answer]

    return [{"messages": messages(number), "tools": [{"name": "f"}]} for number in range(count)]


def losses_of_ours(ranks, folder, model, rows, **options):
    training = {"duration": f"{STEPS} steps", "global_batch_size": BATCH, "shuffle": False, "precision": "float32"}
    config = config_for(folder, model, rows, training=training, **options)
    ranks.train(config | {"optimizer": {"name": "adamw", "lr": LR, "options": {"weight_decay": 0}}}, 2)
    return column(folder / "run", "train_loss")


def losses_of_theirs(trainer_class, arguments_class, folder, rows, settings=None, **parts):
    usual = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": LR, "logging_steps": 1}
    usual |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    usual |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = arguments_class(folder / "theirs", **usual | (settings or {}))
    trainer = trainer_class(args=arguments, train_dataset=datasets.Dataset.from_list(rows), **parts)
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert len(set(losses)) == STEPS
    return pytest.approx(losses, abs=1e-4)


def causal_parts(folder, template=None):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template or tokenizer.chat_template
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **NO_DROPOUT)
    return {"model": model, "processing_class": tokenizer}


@pytest.mark.parametrize("packing", [False, True])
def test_sft_with_tools_follows_trl(ranks, tmp_path, llama, packing):
    rows, settings = (
        tool_chats(STEPS * BATCH),
        {"assistant_only_loss": True, "padding_free": packing, "max_length": None},
    )
    theirs = losses_of_theirs(
        trl.SFTTrainer, trl.SFTConfig, tmp_path, rows, settings, **causal_parts(llama, WITH_TOOLS)
    )
    options = {"chat_template": WITH_TOOLS, "config": NO_DROPOUT, "packing": packing}
    assert losses_of_ours(ranks, tmp_path, llama, rows, **options) == theirs


@pytest.mark.parametrize(
    ("rows", "options"), [(preferences(16), {"method": "lora"}), (chat_preferences(16), {"packing": True, "beta": 0.3})]
)
def test_dpo_follows_trl(ranks, tmp_path, llama, rows, options):
    parts = causal_parts(llama)
    if "method" in options:
        torch.manual_seed(0)
        parts["model"] = peft.get_peft_model(
            parts["model"], peft.LoraConfig(lora_alpha=16, target_modules="all-linear")
        )
    else:
        parts["ref_model"] = causal_parts(llama)["model"]
    theirs = losses_of_theirs(
        trl.DPOTrainer, trl.DPOConfig, tmp_path, rows, {"beta": options.get("beta", 0.1)}, **parts
    )
    ours = losses_of_ours(ranks, tmp_path, llama, rows, **options)
    assert ours == theirs
    assert ours[0] == pytest.approx(math.log(2))
    assert any(key.startswith("reference.") for key in weights(tmp_path / "run")) == ("ref_model" in parts)


def test_t5_follows_hf_trainer(ranks, tmp_path, t5):
    rows, tokenizer, model = (
        completions(16),
        AutoTokenizer.from_pretrained(t5),
        AutoModelForSeq2SeqLM.from_pretrained(t5),
    )
    cut = {"truncation": True, "max_length": 6}
    encoded = [dict(tokenizer("yes " + row["prompt"], text_target=row["completion"], **cut)) for row in rows]
    parts = {"model": model, "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer, model)}
    theirs = losses_of_theirs(transformers.Trainer, transformers.TrainingArguments, tmp_path, encoded, **parts)
    assert losses_of_ours(ranks, tmp_path, t5, rows, prefix="yes ", max_length=6) == theirs
    assert task_of(config_for(tmp_path, t5, encoded)).show_rows(16) == task_of(
        config_for(tmp_path, t5, rows, prefix="yes ", max_length=6)
    ).show_rows(16)


@pytest.mark.parametrize(
    ("base", "rows", "options"),
    [
        ("llama", chats(), {"packing": True, "activation_checkpointing": True}),
        ("llama", preferences(), {"method": "lora", "packing": True}),
        ("gpt2", preferences(), {}),
        ("t5", completions(), {"method": "lora"}),
        ("experts", completions(), {"router_loss": "auto"}),
        ("experts", chats(), {"method": "lora", "lora": {"experts": True}, "new_tokens": ["<a>"]}),
    ],
    indirect=["base"],
)
def test_the_weights_are_the_same_on_any_workers_sharded_and_across_a_resume(ranks, tmp_path, base, rows, options):
    def trained(name, workers, sharding="none", **stopping):
        training = {"sharding": sharding}
        config = config_for(tmp_path, base, rows, output=name, data={"validation": 0.2}, training=training, **options)
        ranks.train(config, workers, **stopping)
        return weights(tmp_path / name)

    one = trained("one", 1)
    assert plain.largest_difference(one, trained("resumed", 3, stop_after=2)) > 1e-4
    shutil.rmtree(tmp_path / "cache")
    assert plain.largest_difference(one, trained("resumed", 2, "full")) < 1e-12
    for name in ("train_loss", "val_loss"):
        assert column(tmp_path / "resumed", name)[-1] == pytest.approx(column(tmp_path / "one", name)[-1], abs=1e-12)


def test_dpo_reports_its_rewards_and_leaves_out_a_pair_whose_prompt_fills_the_row(tmp_path, llama):
    rows = preferences(6)
    held_out = [*rows, rows[0] | {"prompt": "the cat " * 30}]
    config = config_for(tmp_path, llama, held_out, max_length=16, beta=0.5)
    config["data"]["validation"] = config["data"]["train"]
    best = orchestrator.run(config, in_process=True).best
    tokenizer, trained = AutoTokenizer.from_pretrained(llama), orchestrator.load_model(tmp_path / "run")
    trained.save_pretrained(tmp_path / "saved")
    policy, report = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())

    def log_probability(model, prompt, answer):
        tokens = tokenizer(prompt + answer + tokenizer.eos_token, return_tensors="pt")["input_ids"]
        each = model(tokens).logits[0, :-1].double().log_softmax(1).gather(1, tokens[0, 1:, None])
        return each[len(tokenizer(prompt)["input_ids"]) - 1 :].sum().item()

    reference = causal_parts(llama)["model"]
    chosen, rejected = (
        0.5
        * torch.tensor(
            [
                log_probability(policy, row["prompt"], row[name]) - log_probability(reference, row["prompt"], row[name])
                for row in rows
            ]
        )
        for name in ("chosen", "rejected")
    )
    expected = {
        "loss": (rejected - chosen).exp().log1p(),
        "accuracy": (chosen > rejected).float(),
        "chosen_reward": chosen,
    }
    for name, values in expected.items():
        assert best[f"val_{name}"] == pytest.approx(values.mean().item(), abs=1e-4)


def test_dpo_trains_its_adapters_under_autocast(tmp_path, llama):
    task = task_of(config_for(tmp_path, llama, preferences(4), method="lora"))
    model = task.model()
    with torch.autocast("cpu", torch.bfloat16):
        loss = task.loss(model, whole_batch(task))
    loss.total.backward()
    assert loss.total.item() == pytest.approx(4 * math.log(2))
    assert all(one.grad.any() for name, one in model.named_parameters() if "lora_B" in name)


def test_dpo_does_not_start_from_weights_that_its_reference_lacks(tmp_path, llama):
    config = config_for(tmp_path, llama, preferences())
    config["task"]["init_from"] = str(llama / "model.safetensors")
    with pytest.raises(InputError, match=r"task\.init_from.*Export"):
        orchestrator.plan(config)


@pytest.mark.parametrize("packing", [False, True])
def test_the_router_loss_is_transformers_own_for_each_row(tmp_path, experts, packing):
    task = task_of(config_for(tmp_path, experts, completions(5), router_loss="auto", packing=packing))
    model, theirs, expected = task.model(), AutoModelForCausalLM.from_pretrained(experts), 0
    for number in range(5):
        tokens, marks = (torch.tensor(part.tolist())[None] for part in task.dataset("train")[number][:2])
        expected += (
            marks.sum() * theirs(tokens, labels=tokens.masked_fill(marks == 0, -100), output_router_logits=True).loss
        )
    (total := task.loss(model, whole_batch(task)).total).backward()
    expected.backward()
    torch.testing.assert_close(total, expected)
    for ours, other in zip(model.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, other.grad, rtol=1e-4, atol=1e-4)
    assert task.loss(model.eval(), whole_batch(task)).total < total - 1


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({}, "router_loss"),
        ({"router_loss": 0}, None),
        ({"method": "lora"}, "lora.experts"),
        ({"method": "lora", "lora": {"experts": True}}, None),
    ],
)
def test_experts_that_would_go_unbalanced_or_unadapted_are_warned_of(tmp_path, experts, options, warning):
    warnings = task_of(config_for(tmp_path, experts, completions(), **options)).warnings()
    assert [warning in one for one in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("base", "rows", "options"),
    [
        ("llama", preferences(4), {"training": {"frozen_dtype": "bfloat16", "precision": "bfloat16"}}),
        ("t5", completions(4), {"method": "lora", "quantize": "nf4"}),
        ("t5", completions(4), {"pretrained": False, "config": {"d_model": 8, "d_ff": 8, "num_layers": 1}}),
    ],
    indirect=["base"],
)
def test_an_objective_learns_in_few_bits_and_from_random_weights(tmp_path, base, rows, options):
    model, options = (base, options) if "config" not in options else ("t5", options | {"tokenizer": str(base)})
    orchestrator.run(config_for(tmp_path, model, rows, **options), {"optimizer.lr": 0.005}, in_process=True)
    losses = column(tmp_path / "run", "train_loss")
    assert losses[-1] < losses[0]


def test_marians_fixed_positions_do_not_train(tmp_path, t5):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.MarianConfig(**sizes, d_model=8, vocab_size=200, pad_token_id=0, decoder_start_token_id=0)
    transformers.MarianMTModel(config).save_pretrained(tmp_path / "marian")
    model = task_of(config_for(tmp_path, tmp_path / "marian", completions(), tokenizer=str(t5))).model()
    assert all(one.requires_grad != ("embed_positions" in name) for name, one in model.named_parameters())


def test_the_adapter_of_routed_and_shared_experts_loads_in_peft(tmp_path, llama):
    sizes = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    }
    folder = save_like(tmp_path / "model", llama, "qwen2_moe", **sizes)
    task = task_of(config_for(tmp_path, folder, completions(), method="lora", lora={"experts": True}))
    model, tokens = task.model().eval(), torch.tensor([[5, 6, 7]])
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.1)
    (adapter := tmp_path / "adapter").mkdir()
    task.export_adapter(model, adapter, torch.float32)
    loaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), adapter)
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


def test_lora_passes_over_a_router_that_is_a_linear_layer_and_trains_tokens_that_are_named_as_new(tmp_path, llama):
    folder = save_like(
        tmp_path / "model", llama, "llama4_text", num_local_experts=2, intermediate_size_mlp=8, head_dim=8
    )
    task = task_of(config_for(tmp_path, folder, completions(2), method="lora", new_tokens=["<|end|>"]))
    task.loss(model := task.model(), whole_batch(task)).total.backward()
    assert model.get_input_embeddings().weight.grad.any()
