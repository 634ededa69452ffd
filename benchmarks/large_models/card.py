"""The most that torch has allocated on a GPU in a run of a config in examples/llama-8b, beside the plan's estimate."""

import shutil

import tokenizers
import torch
import transformers

from benchmarks.large_models.commands import orchestrator, rows_of
from benchmarks.large_models.shapes import LLAMAS
from benchmarks.speed.processes import ROOT
from orchestrator.config.loading import load_config

_ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
SIZES = {"8B": LLAMAS["8B"], "1B": _ONE_BILLION | {"tie_word_embeddings": True}}
CASES = {"8B, LoRA": ("8B", "lora", None), "8B, QLoRA": ("8B", "lora", "nf4"), "1B, in full": ("1B", "full", None)}


def measure(text, scratch):
    rows = rows_of(text, 9000, folder := scratch.folder())
    for name, sizes in SIZES.items():
        save_llama(sizes, folder / name)
    yield "| Llama, 2 × 2,048 tokens | peak, GiB | `plan`, GiB | ratio |\n" + "| --- " * 4 + "|"
    for what, (name, method, quantize) in CASES.items():
        peak, planned = peak_and_plan(folder / name, method, quantize, rows, scratch)
        yield f"| {what} | {peak / 2**30:.1f} | {planned / 2**30:.1f} | {planned / peak:.2f} |"


def save_llama(sizes, folder):
    """With random weights, and a token for each byte."""
    config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    by_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {token: number for number, token in enumerate(["<eos>", *sorted(by_bytes.alphabet())])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = by_bytes, tokenizers.decoders.ByteLevel()
    transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)


def peak_and_plan(model, method, quantize, rows, scratch):
    settings = {"task.options.model": model, "task.options.quantize": quantize, "data.train": rows}
    settings |= {"resources.workers": 1, "training.duration": "3 steps", "training.global_batch_size": 8}
    config = load_config(ROOT / f"examples/llama-8b/{method}.yaml", settings)[0].model_dump(mode="json")
    planned = orchestrator("plan", config, scratch, device="cuda")[0]["memory_bytes"]
    result, folder = orchestrator("run", config, scratch, "--in-process", device="cuda")
    shutil.rmtree(folder / "run")
    return result["usage"]["peak_gpu_memory_bytes"], planned
