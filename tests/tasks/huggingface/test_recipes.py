"""The example recipes train as they are written, with tiny models in the place of theirs."""

import pytest

import orchestrator
from tests.support.runs import ROOT, column
from tests.tasks.huggingface.tiny import save_like

STAND_INS = {"alpaca-lora": "llama", "sharegpt-chatml": "gpt2", "dpo": "llama", "summarize": "t5", "pretrain": "gpt2"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/language-models/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_lowers_its_validation_loss(request, tmp_path, path):
    base, key = (
        request.getfixturevalue(name := STAND_INS[path.stem]),
        "tokenizer" if path.stem == "pretrain" else "model",
    )
    if name != "t5":
        base = save_like(tmp_path / "model", base, name, max_position_embeddings=256)
    settings = {f"task.options.{key}": str(base), "resources.gpus": "none", "output": tmp_path / "run"}
    orchestrator.run(path, settings | {"evaluation.every": "3 steps", "training.duration": "6 steps"}, in_process=True)
    first, last = column(tmp_path / "run", "val_loss")
    assert last < first
