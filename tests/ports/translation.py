"""Translating words into their reverse, with micro-batches by tokens and BLEU from greedy decoding."""

import math
from collections import Counter
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from orchestrator import Loss, Task, context, log
from tests.ports.classifier import SIZES

PADDING, END, VOCABULARY, LONGEST = 0, 1, 5, 6


def pairs(split):
    generator = torch.Generator().manual_seed(len(split))
    lengths = torch.randint(1, LONGEST, (SIZES[split],), generator=generator).tolist()
    sources = [torch.randint(END + 1, VOCABULARY, (length,), generator=generator) for length in lengths]
    return [(source, pad(source.flip(0), (0, 1), value=END)) for source in sources]


def spelled(tokens):
    return " ".join(f"w{token}" for token in tokens)


def bleu(hypotheses, references):
    """BLEU over words and pairs of words. Each count is one higher, so that an untrained model has a score too."""
    said, meant, score = [one.split() for one in hypotheses], [one.split() for one in references], 100
    for grams in (Counter, lambda words: Counter(pairwise(words))):
        matches = sum((grams(ours) & grams(theirs)).total() for ours, theirs in zip(said, meant, strict=True))
        score *= math.sqrt((matches + 1) / (sum(grams(ours).total() for ours in said) + 1))
    return score * math.exp(min(1 - sum(map(len, meant)) / sum(map(len, said)), 0))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, 4), nn.Linear(8, VOCABULARY)
        self.encoder, self.decoder = nn.RNN(4, 8, batch_first=True), nn.RNN(4, 8, batch_first=True)

    def encode(self, sources):
        states, _ = self.encoder(self.words(sources))
        return states[range(len(sources)), (sources != PADDING).sum(1) - 1].unsqueeze(0)

    def forward(self, sources, targets):
        previous = pad(targets[:, :-1], (1, 0), value=END)
        return self.head(self.decoder(self.words(previous), self.encode(sources))[0])

    def generate(self, sources):
        """A list of tokens for each source, up to its first END."""
        state, tokens = self.encode(sources), sources.new_full((len(sources), 1), END)
        for _ in range(LONGEST):
            output, state = self.decoder(self.words(tokens[:, -1:]), state)
            tokens = torch.cat([tokens, self.head(output).argmax(2)], 1)
        return [row[: row.index(END) + 1] if END in row else row for row in tokens[:, 1:].tolist()]


class Reversal(Task):
    def model(self):
        return Translator()

    def dataset(self, split):
        if split == "validation":
            return {"all": pairs(split), "generated": pairs(split)[:11]}
        return pairs(split) if split == "train" else None

    def example_lengths(self, dataset):
        return [len(target) for _, target in dataset]

    def collate(self, examples):
        return [pad_sequence(side, batch_first=True) for side in zip(*examples, strict=True)]

    def loss(self, model, batch):
        sources, targets = batch
        total = cross_entropy(model(sources, targets).mT, targets, ignore_index=PADDING, reduction="sum")
        outputs = {}
        if context().dataset == "generated":
            said = model.generate(sources)
            outputs = {"said": said, "meant": [spelled(row[row != PADDING].tolist()) for row in targets]}
            log("translation", spelled(said[0]))
        return Loss(total, (targets != PADDING).sum(), outputs)

    def metrics(self, outputs):
        if not outputs:
            return {}
        said = [spelled(map(int, row)) for row in outputs["said"]]
        return {"bleu": bleu(said, outputs["meant"]), "length": sum(map(len, outputs["said"])) / len(said)}
