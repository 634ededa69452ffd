"""Supervised fine-tuning on rows of uneven length, packed and padded, beside TRL's SFTTrainer.

    python -m benchmarks.packing.compare [--device cuda] [--rounds 3]

Each contestant trains the same Llama on the same rows, in a process of its own and with about as many real tokens in a
step. The figure is the real tokens a second, after some steps to warm up.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS_IN_A_STEP, WARM_UP = 16, 3
WORKLOADS = {
    "cpu": {
        "model": {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 8192},
        "heads": (4, 2),
        "median": 80,
        "max_length": 1024,
        "steps": 12,
    },
    "cuda": {  # Llama 3.2 1B with half of its layers, so that 16 padded rows fit in 80 GB
        "model": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "vocab_size": 128256},
        "heads": (32, 8),
        "median": 320,
        "max_length": 2048,
        "steps": 24,
    },
}
CONTESTANTS = ("ours, packed", "ours, padded", "TRL, packed", "TRL, packed, one pack a pass", "TRL, padded")


def write_model_and_rows(folder, workload):
    """Random weights and random tokens, which take the time that real ones do. Return the rows' lengths."""
    import tokenizers
    import torch
    import transformers

    (heads, shared_heads), size = workload["heads"], workload["model"]["vocab_size"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(size)}, "w0"))
    transformers.TokenizersBackend(tokenizer_object=words, eos_token="w1", pad_token="w0").save_pretrained(folder)
    settings = {"num_attention_heads": heads, "num_key_value_heads": shared_heads, "tie_word_embeddings": True}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**workload["model"], **settings))
    model.bfloat16().save_pretrained(folder)
    draw, count = np.random.default_rng(0), 2 * ROWS_IN_A_STEP * (WARM_UP + workload["steps"])
    lengths = draw.lognormal(np.log(workload["median"]), 0.9, count).astype(int).clip(8, workload["max_length"])
    rows = (json.dumps({"input_ids": draw.integers(2, size, length).tolist()}) + "\n" for length in lengths)
    (folder / "rows.jsonl").write_text("".join(rows))
    return lengths


def ours(folder, device, packs):
    import orchestrator

    workload, lengths = WORKLOADS[device], [len(row["input_ids"]) for row in _read(folder / "rows.jsonl")]
    last = WARM_UP + workload["steps"]
    training = {"duration": f"{last + 1} steps", "global_batch_size": ROWS_IN_A_STEP, "shuffle": False}
    training |= {"precision": "bfloat16" if device == "cuda" else "float32", "clip_grad_norm": 1, "log_every": "1 step"}
    options = {"model": str(folder), "packing": packs, "max_length": workload["max_length"]}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        config = {
            "task": {"name": "huggingface", "options": options},
            "data": {"train": str(folder / "rows.jsonl"), "validation": None, "cache": scratch},
            "training": training,
            "optimizer": {"lr": 2e-5},
            "resources": {"workers": 1, "gpus": "auto" if device == "cuda" else "none"},
            "output": f"{scratch}/run",
        }
        orchestrator.run(config, in_process=True)
        ended = {row["step"]: row["seconds"] for row in _read(Path(scratch, "run/metrics.jsonl"))}
    return sum(lengths[WARM_UP * ROWS_IN_A_STEP : last * ROWS_IN_A_STEP]) / (ended[last] - ended[WARM_UP])


def with_trl(folder, device, packs, one_pack_a_pass):
    import datasets
    import torch
    import transformers
    import trl

    workload, rows = WORKLOADS[device], _read(folder / "rows.jsonl")
    batch_size, passes = ROWS_IN_A_STEP, 1
    if packs:
        batch_size = round(ROWS_IN_A_STEP * np.mean([len(row["input_ids"]) for row in rows]) / workload["max_length"])
        batch_size, passes = (1, batch_size) if one_pack_a_pass else (batch_size, 1)
    arguments = trl.SFTConfig(
        folder / "trl",
        packing=packs,
        max_length=workload["max_length"],
        max_steps=WARM_UP + workload["steps"],
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=passes,
        gradient_checkpointing=False,  # its default, which would slow it down
        train_sampling_strategy="random" if packs else "sequential",  # packs come sorted
        bf16=device == "cuda",
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to=[],
    )
    marks, tokens = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, _arguments, state, *_, **__):
            if state.global_step in (WARM_UP, state.max_steps):
                getattr(torch, device).synchronize()
                marks.append((time.perf_counter(), len(tokens)))

    class Counting(trl.SFTTrainer):
        def training_step(self, model, inputs, *others):
            tokens.append(inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].numel())
            return super().training_step(model, inputs, *others)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    Counting(model, arguments, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Clock()]).train()
    (start, before), (end, _) = marks
    return int(sum(tokens[before:])) / (end - start)


def _read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _in_a_process(name, folder, device):
    command = [sys.executable, "-m", __spec__.name, "--device", device, "--contestant", name, "--folder", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
    print(f"{name}: {(speed := float(done.stdout.split()[-1])):,.0f}", file=sys.stderr)
    return speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contestant", choices=CONTESTANTS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if name := given.contestant:
        arguments = given.folder, given.device, "packed" in name
        print(ours(*arguments) if name.startswith("ours") else with_trl(*arguments, "one pack" in name))
        return
    with tempfile.TemporaryDirectory() as folder:
        lengths = write_model_and_rows(Path(folder), WORKLOADS[given.device])
        rounds = [
            {name: _in_a_process(name, folder, given.device) for name in CONTESTANTS} for _ in range(given.rounds)
        ]
    print(f"Rows have {lengths.mean():.0f} tokens on average, and at most {lengths.max():,}.\n")
    print("| | tokens a second | ours, packed, is |\n| --- | --- | --- |")
    for name in CONTESTANTS:
        ratios = [speeds[CONTESTANTS[0]] / speeds[name] for speeds in rounds]
        spread = f"{statistics.median(ratios):.2f} × ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(speeds[name] for speeds in rounds):,.0f} | {spread} |")


if __name__ == "__main__":
    main()
