from statistics import mean

import torch
from torch.nn.functional import cross_entropy

from tests.ports import loop, translation
from tests.ports.loop import BATCH, LR, STEPS
from tests.ports.translation import Translator, pairs, spelled
from tests.support import plain


def token_loss(model, examples):
    """Each example by itself, so that nothing is padded."""
    logits = torch.cat([model(source[None], target[None])[0] for source, target in examples])
    return cross_entropy(logits, torch.cat([target for _, target in examples]))


def test_translation_has_micro_batches_by_tokens_and_bleu_at_its_own_interval(port):
    train, held_out, lengths = pairs("train"), pairs("validation"), set()

    def validate(model, step):
        found = dict.fromkeys(["val_loss", "val_all_loss"], token_loss(model, held_out))
        if step in (6, STEPS):
            said = [model.generate(source[None])[0] for source, _ in held_out[:11]]
            meant = [spelled(target.tolist()) for _, target in held_out[:11]]
            lengths.update(map(len, said))
            found["val_generated_loss"] = token_loss(model, held_out[:11])
            found["val_generated_bleu"] = translation.bleu(list(map(spelled, said)), meant)
            found["val_generated_length"] = mean(map(len, said))
        return found

    model = loop.built(Translator)
    expected = loop.train(
        model,
        torch.optim.Adam(model.parameters(), LR),
        batches=plain.batches(len(train), BATCH, STEPS),
        forward=lambda model, indices, step: {"train_loss": token_loss(model, [train[index] for index in indices])},
        validate=validate,
    )
    assert len(lengths) > 1
    port.check(
        "translation.py:Reversal",
        expected,
        training={"micro_batch_size": "auto", "micro_batch_tokens": 16},
        optimizer={"name": "adam", "options": {}},
        evaluation={"intervals": {"generated": "6 steps"}},
    )
