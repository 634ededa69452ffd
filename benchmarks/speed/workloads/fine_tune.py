"""A classifier of the corpus's speeches, through the huggingface task. Padding and accumulation show.

A speech is what lies between blank lines, a token is a word or a mark, and the longest are cut to 256 tokens.
Everyone pads a micro-batch to its longest row. The model is a BERT with random weights and its usual dropout: 2 layers
of width 128, with a global batch of 64 in micro-batches of 8. On GPUs it has BERT-base's layers, and 256 in 32s.
"""

import json
import re
from collections import Counter

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.speed.workloads.workload import Workload

MAX_TOKENS, WORDS = 256, 4000
_TINY = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 128, "intermediate_size": 512}


class FineTune(Workload):
    title = "padded fine-tune"

    def __init__(self, folder, options, device, workers):
        self.device, self._folder, self.adamw = device, folder, {"lr": 5e-5, "options": {}}
        self.global_batch_size, self.micro_batch_size = (256, 32) if device == "cuda" else (64, 8)
        text = options.corpus.read_text(encoding="utf-8")
        speeches = [speech.strip() for speech in text.split("\n\n") if speech.strip()]
        self.size = self.in_whole_batches(len(speeches))
        rows = [{"text": speech, "label": len(speech) % 2} for speech in speeches[: self.size]]
        (folder / "speeches.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))

        commonest = Counter(re.findall(r"\w+|[^\w\s]", text.lower())).most_common(WORDS)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(word for word, _ in commonest)]
        tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
        tokenizer.save_pretrained(folder / "model")
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=len(words), **({} if device == "cuda" else _TINY))
        transformers.BertForSequenceClassification(config).save_pretrained(folder / "model")

        encoded = tokenizer([row["text"] for row in rows], truncation=True, max_length=MAX_TOKENS)
        columns = {**encoded, "labels": [row["label"] for row in rows]}
        examples = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        (folder / "tokenized.json").write_text(json.dumps(examples))

    def config(self):
        options = {"model": str(self._folder / "model"), "text": "text", "max_length": MAX_TOKENS}
        return {
            "task": {"name": "huggingface", "options": options},
            "data": {"train": str(self._folder / "speeches.jsonl"), "target": "label", "validation": None},
            "training": {"group_by_length": True},
        }

    def model(self):
        return transformers.BertForSequenceClassification.from_pretrained(self._folder / "model").train()

    def loss(self, model, batch):
        return model(**batch).loss

    def dataset(self):
        return json.loads((self._folder / "tokenized.json").read_text())

    def collate_function(self):
        tokenizer = transformers.BertTokenizer.from_pretrained(self._folder / "model")
        return lambda examples: dict(tokenizer.pad(examples, return_tensors="pt"))

    def lengths(self):
        return torch.tensor([len(example["input_ids"]) for example in self.dataset()])

    def tuned_batches(self, epochs, device):
        examples, lengths = self.dataset(), self.lengths()
        tokens = pad_sequence([torch.tensor(example["input_ids"]) for example in examples], batch_first=True).to(device)
        labels = torch.tensor([example["labels"] for example in examples], device=device)
        for epoch in epochs:
            for rows, longest in zip(epoch.to(device), lengths[epoch].amax(1).tolist(), strict=True):
                chosen = tokens[:, :longest].index_select(0, rows)
                yield {"input_ids": chosen, "attention_mask": chosen != 0, "labels": labels.index_select(0, rows)}
