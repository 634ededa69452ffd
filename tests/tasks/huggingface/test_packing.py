"""Packed rows have the loss and the gradients that they have alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import orchestrator
from orchestrator.data.sampler import assign_packed
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface import chunked_loss
from tests.support import plain
from tests.support.runs import weights
from tests.tasks.huggingface.tiny import completions, config_for, save_like, task_of, whole_batch

ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 24, "pad_token_id": 1},
    "mistral": {"sliding_window": 3},
    "gemma3_text": {"head_dim": 8, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "granitemoe": {"num_local_experts": 2},  # transformers' own attention mixes its packed rows
    "gpt_oss": {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 3},  # has no sdpa
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_packing_changes_neither_the_loss_nor_a_gradient(tmp_path, llama, model_type, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_MIN_TOKENS", 7)
    monkeypatch.setattr(chunked_loss, "_MIN_LOGITS", 1)
    folder = save_like(tmp_path / "model", llama, model_type, **ARCHITECTURES[model_type])
    rows = [*completions(5), {"prompt": "the", "completion": ""}]
    alone, packed = (task_of(config_for(tmp_path, folder, rows, packing=packing)) for packing in (False, True))
    models, batch = [task.model().double().eval() for task in (alone, packed)], whole_batch(packed)
    assert batch["input_ids"].shape == (1, alone.example_lengths(alone.dataset("train")).sum())
    expected = sum(alone.loss(models[0], alone.collate([alone.dataset("train")[n]])).total for n in range(len(rows)))
    found = packed.loss(models[1], batch).total
    gradients = (
        torch.autograd.grad(loss, model.parameters()) for loss, model in zip((expected, found), models, strict=True)
    )
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)

    stored = packed.blank_model().double().eval()  # as `evaluate` builds it
    stored.load_state_dict(models[1].state_dict())
    batch = whole_batch(packed)
    assert [found.item(), packed.loss(stored, batch).total.item()] == pytest.approx([expected.item()] * 2, abs=1e-10)


@pytest.mark.parametrize(
    ("model_type", "settings"), [("mamba", {"state_size": 4}), ("bloom", {}), ("lfm2", {"full_attn_idxs": [1]})]
)
def test_a_model_that_mixes_packed_rows_is_refused(tmp_path, llama, model_type, settings):
    folder = save_like(tmp_path / "model", llama, model_type, **settings)
    with pytest.raises(InputError, match=r"task\.options\.packing.*does not keep packed rows apart"):
        task_of(
            config_for(
                tmp_path, folder, completions(), packing=True, pretrained=False, config={"initializer_range": 0.02}
            )
        ).model()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 60), st.integers(1, 4), st.booleans())
def test_micro_batches_by_packed_tokens_fit_and_do_not_depend_on_the_workers(lengths, tokens, workers, sorts):
    lengths = np.array(lengths)
    alone = {number: part.tolist() for number, part in assign_packed(lengths, tokens, 0, 1, sorts).items()}
    dealt = [assign_packed(lengths, tokens, rank, workers, sorts) for rank in range(workers)]
    assert sorted((number, part.tolist()) for own in dealt for number, part in own.items()) == sorted(alone.items())
    assert sorted(alone) == list(range(len(alone)))
    assert sorted(place for part in alone.values() for place in part) == list(range(len(lengths)))
    assert all(len(part) == 1 or lengths[part].sum() <= tokens for part in alone.values())
    assert len(alone) <= 2 * -(-lengths.sum() // tokens)


def test_a_packed_run_in_tokens_has_the_weights_of_a_padded_one_in_examples(ranks, tmp_path, llama):
    rows, options = completions(20), {"config": {"attention_dropout": 0}}
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokens = sum(len(tokenizer(row["prompt"] + row["completion"])["input_ids"]) + 1 for row in rows)
    training = {"duration": "2 epochs", "global_batch_size": 10}
    ranks.train(config_for(tmp_path, llama, rows, output="padded", training=training, **options), 1)
    training = {"duration": f"{2 * tokens} tokens", "global_batch_size": f"{tokens // 2} tokens"}
    training |= {"micro_batch_size": "auto", "micro_batch_tokens": tokens // 5}
    config = config_for(tmp_path, llama, rows, training=training, packing=True, **options)
    assert orchestrator.plan(config).micro_batch_size == 3
    ranks.train(config, 2)
    assert plain.largest_difference(weights(tmp_path / "padded"), weights(tmp_path / "run")) < 1e-12
