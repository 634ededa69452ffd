"""The objectives: how each collates a batch, what its loss is, and what it reports.

Losses are summed here: transformers' own are means, and always in float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from orchestrator.run_context import log
from orchestrator.task import Loss
from orchestrator.tasks.huggingface.adapters import without_adapters
from orchestrator.tasks.huggingface.batches import (
    Batch,
    Example,
    causal_batch,
    forward,
    membership,
    padded,
    padded_inputs,
    sum_by_row,
    token_losses,
)
from orchestrator.tasks.huggingface.chunked_loss import IGNORED, token_cross_entropy
from orchestrator.tasks.huggingface.experts import balance_by_row
from orchestrator.tasks.huggingface.float64 import keeping_float64
from orchestrator.tasks.huggingface.model import reference_of
from orchestrator.tasks.metrics import CLASSIFICATION_METRICS, classification_metrics


class Objective(ABC):
    """What a model is trained to do with its rows."""

    metric_names: ClassVar[Sequence[str]] = ("perplexity",)
    sequence_names: ClassVar[Sequence[str]] = ("",)
    """What the sequences of an example are called."""

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Batch: ...

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Loss: ...

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        return {"perplexity": float((outputs["total"].double().sum() / outputs["count"].sum()).exp())}


@dataclass(frozen=True)
class Classification(Objective):
    """Predicts a row's class."""

    padding: int
    has_token_types: bool
    metric_names: ClassVar = tuple(CLASSIFICATION_METRICS)

    def collate(self, examples: Sequence[Example]) -> Batch:
        batch = padded_inputs(examples, self.padding) | {"labels": torch.tensor([one.label for one in examples])}
        return batch | {"token_type_ids": padded([one.marks for one in examples], 0)} if self.has_token_types else batch

    def loss(self, model: Any, batch: Batch) -> Loss:
        logits, labels = self.logits(model, batch), batch["labels"]
        outputs = {} if model.training else {"logits": logits, "labels": labels}
        return Loss(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), len(labels), outputs)

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        return classification_metrics(outputs["logits"], outputs["labels"])

    def logits(self, model: Any, batch: Batch) -> Tensor:
        logits: Tensor = forward(model, {name: tensor for name, tensor in batch.items() if name != "labels"}).logits
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


@dataclass(frozen=True)
class Causal(Objective):
    """Predicts each scored token from those before it."""

    packs: bool
    router_coefficient: float

    def collate(self, examples: Sequence[Example]) -> Batch:
        return causal_batch(examples, packs=self.packs)

    def loss(self, model: Any, batch: Batch) -> Loss:
        if not (self.router_coefficient and model.training):
            return _per_token(model, token_losses(model, batch)[0], batch["labels"])
        losses, outputs = token_losses(model, batch, output_router_logits=True)
        top_k = model.config.get_text_config().num_experts_per_tok
        scored = sum_by_row(batch, batch["labels"] != IGNORED)
        balance = (balance_by_row(outputs.router_logits, top_k, membership(batch)) * scored).sum()
        log("router_loss", balance, count=scored.sum())
        return Loss(losses.sum() + self.router_coefficient * balance, scored.sum())


@dataclass(frozen=True)
class Preference(Objective):
    """DPO (Rafailov et al. 2023): makes the chosen answer likelier than the rejected one, beside a reference model."""

    packs: bool
    beta: float
    metric_names: ClassVar = ("accuracy", "margin", "chosen_reward", "rejected_reward")
    sequence_names: ClassVar = ("chosen", "rejected")

    def collate(self, examples: Sequence[Example]) -> Batch:
        return causal_batch([part for example in examples for part in example.sequences()], packs=self.packs)

    def loss(self, model: Any, batch: Batch) -> Loss:
        # The policy goes first: autocast would keep the casts that a pass without gradients makes of its weights.
        policy = token_losses(model, batch)[0]
        with torch.no_grad(), keeping_float64(model), without_adapters(reference := reference_of(model)):
            before = token_losses(reference, batch)[0]
        chosen, rejected = (self.beta * sum_by_row(batch, before - policy)).view(-1, 2).unbind(1)
        counts = sum_by_row(batch, batch["labels"] != IGNORED).view(-1, 2).all(1)  # not if the prompt fills the row
        margin, pairs = chosen - rejected, counts.sum()
        for name, values in zip(self.metric_names, (margin > 0, margin, chosen, rejected), strict=True):
            log(name, (values * counts).sum(), count=pairs)
        return Loss(-(logsigmoid(margin) * counts).sum(), pairs)

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        return {}  # all are logged


@dataclass(frozen=True)
class SequenceToSequence(Objective):
    """Has a decoder write the target, from what an encoder makes of the source."""

    sequence_names: ClassVar = ("source", "target")

    def collate(self, examples: Sequence[Example]) -> Batch:
        sources = [example.sequences()[0] for example in examples]
        targets = [example.tokens[len(source.tokens) :] for example, source in zip(examples, sources, strict=True)]
        return padded_inputs(sources, 0) | {"labels": padded(targets, IGNORED)}

    def loss(self, model: Any, batch: Batch) -> Loss:
        inputs, labels = dict(batch), batch["labels"]
        if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):  # the others shift labels in forward
            inputs["decoder_input_ids"] = shift(labels=inputs.pop("labels"))
        return _per_token(
            model, token_cross_entropy(forward(model, inputs).logits.flatten(0, 1), labels.flatten()), labels
        )


def _per_token(model: Any, losses: Tensor, labels: Tensor) -> Loss:
    total, count = losses.sum(), (labels != IGNORED).sum()
    return Loss(total, count, {} if model.training else {"total": total, "count": count})
