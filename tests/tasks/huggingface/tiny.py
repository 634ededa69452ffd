"""Tiny random models with real tokenizers, and rows for them."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from orchestrator.config.loading import load_config
from orchestrator.planning.task_info import load_new_task

WORDS = ("the", "cat", "dog", "sat", "ran", "on", "a", "mat", "yes", "no", "user", "assistant", "system", "Answer:")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def sentence(seed, longest=7):
    draw = random.Random(seed)
    return " ".join(draw.choices(WORDS[:10], k=draw.randint(1, longest)))


def completions(count=19):
    return [{"prompt": sentence(n), "completion": " " + sentence(-n - 1, 4)} for n in range(count)]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def chats(count=19):
    return [{"messages": chat(*(sentence(9 * n + k, 3) for k in range(2 + n % 2 * 2)))} for n in range(count)]


def preferences(count=19):
    return [
        {"prompt": sentence(n), "chosen": " " + sentence(-n - 1, 4), "rejected": " " + sentence(n + 99, 5)}
        for n in range(count)
    ]


def chat_preferences(count=19):
    turns = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {name: [{"role": role, "content": row[name].strip()}] for name, role in turns.items()}
        for row in preferences(count)
    ]


def reviews(count=19, classes=("bad", "fair", "good")):
    return [{"text": sentence(n), "label": classes[n % len(classes)]} for n in range(count)]


def save_gpt2(folder):
    """Byte-level BPE with no padding token and no chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    _train(tokenizer, ["<eos>"], pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token="<eos>")
    config = transformers.GPT2Config(**SIZES, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0)
    return _save(folder, transformers.GPT2LMHeadModel, config, tokenizer)


def save_llama(folder):
    """A SentencePiece-like tokenizer that pads with its end of text, on the left, and weights in bfloat16."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    _train(tokenizer, ["<s>", "</s>", "<|turn|>", "<|end|>"], ["\n", *map(chr, range(33, 127))])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", padding_side="left"
    )
    tokenizer.chat_template = TEMPLATE
    config = transformers.LlamaConfig(
        **SIZES, vocab_size=len(tokenizer), intermediate_size=24, attention_dropout=0.1, bos_token_id=0, eos_token_id=1
    )
    return _save(folder, transformers.LlamaForCausalLM, config, tokenizer, torch.bfloat16)


def save_bert(folder):
    """Trained on masked words, so without a pooler."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(vocabulary)})
    config = transformers.BertConfig(**SIZES, vocab_size=len(tokenizer), intermediate_size=24)
    return _save(folder, transformers.BertForMaskedLM, config, tokenizer)


def save_t5(folder):
    """Without dropout. Its tokenizer ends each text, and its head is tied."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    _train(tokenizer, ["<pad>", "</s>"], list(map(chr, range(33, 127))))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": len(tokenizer)}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return _save(folder, transformers.T5ForConditionalGeneration, config, tokenizer)


def save_like(folder, tokenizer_folder, model_type, **settings):
    """A causal model of any architecture, with another's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    sizes = SIZES | {
        "vocab_size": len(tokenizer),
        "intermediate_size": 24,
        "num_key_value_heads": 1,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"bos_token_id": 0, "eos_token_id": 1} | settings)
    return _save(folder, transformers.AutoModelForCausalLM.from_config, config, tokenizer)


def _train(tokenizer, special_tokens, alphabet):
    trainer = trainers.BpeTrainer(special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" ".join(WORDS), *WORDS], trainer)


def _save(folder, model_class, config, tokenizer, dtype=torch.float32):
    torch.manual_seed(1)
    config.initializer_range = 0.3  # so that a wrong token or mask shows in the loss
    model_class(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def config_for(folder, model, rows, *, output="run", data=None, training=None, **options):
    """Four steps in float64. `rows` may be a path. Rows with a label are classified."""
    is_path = not isinstance(rows, list)
    target = {"target": "label"} if not is_path and "label" in rows[0] else {}
    train = str(rows) if is_path else write(folder / "train.jsonl", rows)
    steps = {"duration": "4 steps", "global_batch_size": 7, "micro_batch_size": 2, "log_every": "1 step"}
    return {
        "task": {"name": "huggingface", "options": {"model": str(model), **options}},
        "data": {"train": train, "validation": None, "cache": str(folder / "cache"), **target, **(data or {})},
        "training": steps | {"precision": "float64"} | (training or {}),
        "optimizer": {"name": "sgd", "lr": 0.05, "options": {"momentum": 0.9}},
        "resources": {"gpus": "none"},
        "output": str(folder / output),
    }


def task_of(config):
    return load_new_task(load_config(config)[0]).task


def shown(config, count=9):
    """The rows that `plan --show-rows` prints."""
    return list(task_of(config).show_rows(count).values())


def whole_batch(task, split="train"):
    return task.collate(list(map(task.dataset(split).__getitem__, range(len(task.dataset(split))))))
