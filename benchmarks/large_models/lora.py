"""LoRA of rank 8 on all linear layers of SmolLM2-135M, in one process, with the same rows, batches and types."""

import json
import resource
import sys

from benchmarks.large_models.commands import MB, SMOLLM, orchestrator, python, rows_of

STEPS, BATCH, TOKENS = 4, 2, 512


def measure(text, scratch):
    rows = rows_of(text, 6 * TOKENS, scratch.folder())
    yield "| SmolLM2 with LoRA | ours, MB | HF Trainer's | ratio |\n" + "| --- " * 4 + "|"
    for dtype in ("float32", "bfloat16"):
        training = {"duration": f"{STEPS} steps", "global_batch_size": BATCH, "micro_batch_size": BATCH}
        config = {
            "task": {"name": "huggingface", "options": {"model": SMOLLM, "method": "lora", "max_length": TOKENS}},
            "data": {"train": rows, "validation": None},
            "training": training | {"precision": dtype, "frozen_dtype": None if dtype == "float32" else dtype},
            "checkpoints": {"every": "2 steps"},
        }
        result, ours = orchestrator("run", config, scratch, "--in-process")
        peak = int(python(["-m", __name__, rows, dtype], theirs := scratch.folder(), scratch).split()[-1])
        sizes = [
            _size(max(folder.glob(name))) for folder, name in ((ours, "run/checkpoints/*"), (theirs, "checkpoint-*"))
        ]
        for what, (one, other) in {
            "a checkpoint": sizes,
            "peak RSS": (result["usage"]["peak_memory_bytes"], peak),
        }.items():
            yield f"| {what}, {dtype} | {one / MB:,.1f} | {other / MB:,.1f} | {one / other:.2f} |"


def _size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def train_with_hf_trainer(rows, dtype):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    with open(rows) as lines:  # noqa: PTH123
        tokens = AutoTokenizer.from_pretrained(SMOLLM)([json.loads(line)["text"] for line in lines])["input_ids"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype), lora)
    settings = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "save_steps": 2, "bf16": dtype == "bfloat16"}
    examples = [{"input_ids": row[:TOKENS], "labels": row[:TOKENS]} for row in tokens]
    Trainer(model, TrainingArguments(".", use_cpu=True, report_to=[], **settings), train_dataset=examples).train()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)


if __name__ == "__main__":
    train_with_hf_trainer(*sys.argv[1:])
