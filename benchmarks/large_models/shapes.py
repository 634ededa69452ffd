"""What `plan` works out for the configs in examples/llama-8b, with rows of 2,048 tokens, on 80 GB cards."""

import transformers

from benchmarks.large_models.commands import SMOLLM, orchestrator, rows_of
from benchmarks.speed.processes import ROOT
from orchestrator.config.loading import load_config

LLAMAS = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
CASES = [("8B", "lora", None, 1), ("8B", "lora", "nf4", 1), ("8B", "full", None, 8), ("70B", "lora", None, 8)]


def measure(text, scratch):
    rows = rows_of(text, 9000, folder := scratch.folder())
    for name, sizes in LLAMAS.items():
        transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(SMOLLM, local_files_only=True).save_pretrained(folder / name)
    yield "| Llama 3.1, 2 × 2,048 tokens | cards | sharding | GiB a card, calculated |\n" + "| --- " * 4 + "|"
    for name, method, quantize, workers in CASES:
        settings = {"task.options.model": folder / name, "task.options.quantize": quantize, "data.train": rows}
        settings |= {"resources.accelerator": "H100", "resources.workers": workers}
        config = load_config(ROOT / f"examples/llama-8b/{method}.yaml", settings)[0].model_dump(mode="json")
        plan = orchestrator("plan", config, scratch)[0]
        what = f"{name}, {'QLoRA' if quantize else 'LoRA' if method == 'lora' else 'in full'}"
        yield f"| {what} | {workers} | `{plan['sharding']}` | {plan['memory_bytes'] / 2**30:.1f} |"
