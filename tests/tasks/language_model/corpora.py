"""Small corpora, tokenizers and configs for the language model's tests."""

import random

import numpy as np

from orchestrator.config.data import DataConfig
from orchestrator.tasks.language_model.task import LanguageModelTask

TINY = {"tokenizer": "character", "layers": 2, "heads": 2, "width": 16, "context": 8}
WORDS = ["the", "cat", "sat", "on", "a", "café's", "mat,", "and", "slept.\n", "\n  so", "1234", "猫", "x  "]


def prose(words=400, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    return path


def task_on(train, options=None, data_state=None, origin=None, estimate=False, **data):
    settings = DataConfig(**{"train": train, "validation": None} | data)
    return LanguageModelTask(settings, TINY | (options or {}), 0, data_state, origin=origin, estimate=estimate)


def tokens_in(dataset):
    """The stream, put together again from its examples."""
    tokens, targets = (part.flatten().numpy() for part in dataset.__getitems__(range(len(dataset))))
    is_real = targets >= 0
    assert np.array_equal(tokens[is_real][1:], targets[is_real][:-1])
    return [int(tokens[0]), *targets[is_real].tolist()]


def tokens_at(path, options=None, **data):
    return tokens_in(task_on(path, options, **data).dataset_at(str(path)))


def config_for(train, output, options=None, task=None, **sections):
    defaults = {
        "data": {"train": str(train)},
        "training": {"duration": "6 steps", "global_batch_size": 7, "micro_batch_size": 2, "precision": "float64"},
        "optimizer": {"name": "adamw", "lr": 0.01, "options": {"weight_decay": 0.1}},
        "resources": {"gpus": "none"},
    }
    merged = {name: defaults.get(name, {}) | sections.get(name, {}) for name in defaults | sections}
    task = {"name": "language-model", "options": TINY | (options or {})} | (task or {})
    return {"task": task, "output": str(output), **merged}


def subword_tokenizer(folder, marks_the_start=False):
    """A BPE like GPT-2's, or like Llama 2's, which puts a word mark before every text."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    if marks_the_start:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("▁", "merged_with_next"), decoders.Metaspace()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.train_from_iterator([prose()], trainers.BpeTrainer(special_tokens=["<|endoftext|>"], show_progress=False))
    backend.enable_truncation(16)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    return tokenizer
