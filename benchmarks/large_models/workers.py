"""The largest worker's peak RSS from its start to its last checkpoint, less that of a run with a tiny model."""

import numpy as np

from benchmarks.large_models.commands import MB, orchestrator

LARGE, TINY = {"layers": 12, "heads": 12, "width": 768}, {"layers": 2, "heads": 2, "width": 16}
CASES = [
    *(("none", 1, 16), ("none", 2, 16), ("optimizer", 2, 16), ("optimizer", 4, 16), ("full", 2, 16), ("full", 4, 16)),
    *(("none", 1, 512), ("full", 2, 512)),
]


def measure(text, scratch):
    np.frombuffer(text.encode()[:100_000], np.uint8).astype("<u2").tofile(tokens := scratch.folder() / "tokens.bin")
    yield "| sharding | workers | tokens in a micro-batch | peak, MB | `plan`, MB | ratio |\n" + "| --- " * 6 + "|"
    for sharding, workers, length in CASES:

        def config(shape, context=length, sharding=sharding, workers=workers):
            batches = {"global_batch_size": 2 * workers, "micro_batch_size": 1}
            return {
                "task": {"name": "language-model", "options": shape | {"context": context, "vocabulary_size": 16384}},
                "data": {"train": str(tokens), "validation": None},
                "training": {"duration": "4 steps", "sharding": sharding, "clip_grad_norm": 1} | batches,
                "resources": {"workers": workers, "gpus": "none"},
            }

        runs = (orchestrator("run", one, scratch)[0] for one in (config(LARGE), config(TINY, 16)))
        large, tiny = (run["usage"]["peak_memory_bytes"] / MB for run in runs)
        planned = orchestrator("plan", config(LARGE), scratch)[0]["memory_bytes"] / MB
        peak = large - tiny
        yield f"| `{sharding}` | {workers} | {length} | {peak:,.0f} | {planned:,.0f} | {planned / peak:.2f} |"
