"""The memory of large models: measured, beside the plan and HF Trainer, and worked out from shapes.

    python -m benchmarks.large_models --corpus tinyshakespeare.txt

It needs Linux, 12 GB of memory, and HuggingFaceTB/SmolLM2-135M-Instruct in Hugging Face's cache. The parts:

    workers   a worker's peak on a GPT-2 of 98M parameters under each sharding, and the plan's estimate
    lora      LoRA on SmolLM2: the size of a checkpoint, and the peak, beside HF Trainer
    shapes    the plan's estimates for Llama 3.1 8B and 70B. Nothing is trained
    card      only if named: a GPU's peak on Llamas with random weights, and the plan's estimate. It needs a card of
              32 GB, 48 GB of memory and 40 GB in /tmp, and neither Ray nor SmolLM2

`python -m benchmarks.speed --only sharding --corpus tinyshakespeare.txt` has the speed.
"""

import argparse
from pathlib import Path

from benchmarks.large_models import card, lora, shapes, workers
from benchmarks.speed.processes import Scratch
from benchmarks.speed.table import machine

PARTS = {"workers": workers.measure, "lora": lora.measure, "shapes": shapes.measure}
ON_A_GPU = {"card": card.measure}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS | ON_A_GPU, default=list(PARTS))
    parser.add_argument("--corpus", type=Path, required=True, help="a text of at least 600 KB")
    options = parser.parse_args()
    print(machine("cuda" if "card" in options.only else "cpu"))
    for part in options.only:
        with Scratch() as scratch:
            print()
            for line in (PARTS | ON_A_GPU)[part](options.corpus.read_text(encoding="utf-8"), scratch):
                print(line, flush=True)


if __name__ == "__main__":
    main()
