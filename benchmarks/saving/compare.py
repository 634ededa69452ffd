"""How long a checkpoint holds up training: in the background, and written on the spot.

    python benchmarks/saving/compare.py [--layers 12 --width 768] [--output FOLDER_OR_URI]

The model has GPT-2 small's 124M parameters and Adam's state. Both ways write the same files with the same code.
A stall is all the time that a save adds: the call itself, and the slowing of the steps that run beside the write.
"""

import argparse
import tempfile
import time
from statistics import median

import torch
from torch import nn

from orchestrator.storage.paths import StoragePath
from orchestrator.store.background import BackgroundWriter
from orchestrator.store.checkpoint_writer import CheckpointWriter
from orchestrator.store.checkpoints import newest_checkpoint
from orchestrator.store.records import State
from orchestrator.store.run_folder import RunFolder, WriteFence
from orchestrator.store.weights import distinct_weights

VOCABULARY, POSITIONS, TOKENS = 50257, 1024, 16


class Training:
    def __init__(self, layers, width, device):
        blocks = [nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0) for _ in range(layers)]
        parts = {"tokens": nn.Embedding(VOCABULARY, width), "positions": nn.Embedding(POSITIONS, width)}
        self.model = nn.ModuleDict(parts | {"blocks": nn.Sequential(*blocks, nn.LayerNorm(width))}).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        self.ids, self.steps = torch.arange(TOKENS, device=device), 0

    def step(self):
        began, model = time.perf_counter(), self.model
        self.optimizer.zero_grad(set_to_none=False)
        loss = model["blocks"](model["tokens"](self.ids) + model["positions"](self.ids)).square().mean()
        loss.backward()
        self.optimizer.step()
        loss.item()
        self.steps += 1
        return time.perf_counter() - began


def stall(training, saver, background, waits):
    """The seconds in the call, and those that the steps beside the write took more than usual."""
    usual = median(training.step() for _ in range(5))
    state = State(step=training.steps, best={"step": training.steps})  # so that only the checkpoint is written
    began = time.perf_counter()
    saver.save(state, distinct_weights(training.model), training.optimizer.state_dict())
    if waits:
        background.make_way("checkpoint")
    call, slowing = time.perf_counter() - began, 0.0
    while background.has("checkpoint"):
        slowing += training.step() - usual
    return call, max(slowing, 0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", default=tempfile.gettempdir(), help="where a scratch folder is made and removed")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(max(torch.get_num_threads() - 1, 1))  # a core for the write, as beside any GPU
    training = Training(options.layers, options.width, device)
    folder = RunFolder(StoragePath.of(options.output) / f"saving-benchmark-{time.time_ns()}")
    folder.path.mkdir()
    try:
        with BackgroundWriter(print) as background:
            (writer := WriteFence(folder.path)).claim()
            saver = CheckpointWriter(writer.folder, 1, background)
            saver.keep_best(distinct_weights(training.model), step=0)
            background.make_way("model")
            first = stall(training, saver, background, waits=False)
            pairs = [
                [stall(training, saver, background, waits) for waits in (True, False)] for _ in range(options.repeats)
            ]
        checkpoint = newest_checkpoint(folder)
        megabytes = sum((checkpoint.path / name).size() for name in checkpoint.files) / 1e6
    finally:
        folder.path.remove()

    parameters = sum(parameter.numel() for parameter in training.model.parameters())
    print(f"{parameters / 1e6:.1f}M parameters on {device}, {megabytes:,.0f} MB a checkpoint, in {options.output}")
    waited, beside = ([pair[which] for pair in pairs] for which in (0, 1))
    copying = median(call for call, _ in beside)
    # A save on the spot would need no snapshot, so the time of that is not counted against it.
    on_the_spot, in_the_background = median(map(sum, waited)) - copying, median(map(sum, beside))
    print(f"on the spot        {on_the_spot:6.2f} s")
    print(f"in the background  {in_the_background:6.2f} s, of which the snapshot {copying:.2f} s")
    print(f"  the first time   {sum(first):6.2f} s, which allocates the snapshot")
    print(f"ratio of medians   {in_the_background / on_the_spot:6.2f} over {options.repeats} pairs; the aim is 0.33")


if __name__ == "__main__":
    main()
