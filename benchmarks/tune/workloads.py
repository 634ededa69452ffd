"""The configs that are tuned. Each has about its best learning rate, and lengths that hold at any batch size."""

import json
import random
import re
from pathlib import Path

from sklearn.datasets import load_diabetes

HERE = Path(__file__).resolve().parent


def config(task, duration, size, lr, data=None, every="10%", training=None, **optimizer):
    return {
        "task": task,
        **({"data": data} if data else {}),
        "training": {"duration": duration, "global_batch_size": size, "log_every": "100%", **(training or {})},
        "optimizer": {"lr": lr, "warmup": "5%", "schedule": "cosine", **optimizer},
        "evaluation": {"every": every},
        "resources": {"gpus": "none"},
    }


def gpt(corpus, layers, width, tokens, lr, context=64, size=12):
    """With 4 layers of 128 and 1,536,000 tokens, this is examples/shakespeare."""
    options = {"tokenizer": "character", "layers": layers, "heads": 4, "width": width, "context": context}
    return config(
        {"name": "language-model", "options": options},
        f"{tokens} tokens",
        size,
        lr,
        {"train": str(corpus), "validation": 0.03},
        every="34%",
        training={"clip_grad_norm": 1},
        options={"betas": [0.9, 0.99], "weight_decay": 0.1},
        final_lr_ratio=0.1,
    )


def write_data(folder, corpus):
    """scikit-learn's diabetes table, and short sentences of the corpus with the mark that ends them."""
    load_diabetes(as_frame=True, scaled=False).frame.to_csv(folder / "diabetes.csv", index=False)
    sentences = sorted({*re.findall(r"(?<=[.?!:]\s)([A-Z][a-z]*(?: [A-Za-z]+){2,6})([.?!])", corpus.read_text())})
    rows = [json.dumps({"text": text, "mark": mark}) + "\n" for text, mark in random.Random(0).sample(sentences, 960)]
    (folder / "sentences.jsonl").write_text("".join(rows))


def workloads(folder, corpus, images):
    table, fashion = {"name": "tabular"}, {"folder": str(images)}
    digits = {"train": str(HERE.parents[1] / "examples/digits/digits.csv"), "target": "label"}
    lora = {"model": "sentence-transformers/all-MiniLM-L6-v2", "method": "lora"}
    return {
        "digits": config(table, "20 epochs", 64, 2e-3, digits),
        "diabetes": config(table, "30 epochs", 32, 5e-4, {"train": str(folder / "diabetes.csv"), "target": "target"}),
        "mlp": config({"name": f"{HERE}/task.py:Fashion", "options": fashion}, "6 epochs", 128, 8e-3),
        "cnn": config(
            {"name": f"{HERE}/task.py:FashionConvolutions", "options": fashion},
            "4 epochs",
            64,
            0.032,
            name="sgd",
            options={"momentum": 0.9, "weight_decay": 5e-4},
        ),
        "gpt": gpt(corpus, 4, 128, 1_536_000, 4e-3),
        "tiny-gpt": gpt(corpus, 2, 64, 768_000, 8e-3),
        "longer-gpt": gpt(corpus, 2, 64, 3_840_000, 4e-3, context=16, size=24),
        "lora": config(
            {"name": "huggingface", "options": lora},
            "1 epoch",
            16,
            2e-3,
            {"train": str(folder / "sentences.jsonl"), "target": "mark"},
            every="34%",
            training={"clip_grad_norm": 1},
        ),
    }
