"""Running the product on a config, as a user would."""

import json
import os
from pathlib import Path

from benchmarks.speed.processes import Family

MB = 2**20
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The scratch folder is the commands' home.
HUB = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}


def python(arguments, folder, scratch, device="cpu"):
    """Return what it printed."""
    (family := Family(arguments, folder, scratch, device=device, variables=HUB)).wait_for_exit()
    return family.log.read_text()


def orchestrator(command, config, scratch, *flags, device="cpu"):
    """Return the command's JSON, and its folder."""
    ((folder := scratch.folder()) / "config.yaml").write_text(json.dumps(config | {"output": "run"}))
    printed = python(["-m", "orchestrator", command, "config.yaml", "--json", *flags], folder, scratch, device)
    return json.JSONDecoder().raw_decode(printed[printed.index('{"') if '{"' in printed else printed.index("{\n") :])[
        0
    ], folder


def rows_of(text, characters, folder):
    rows = [json.dumps({"text": text[number * characters :][:characters]}) + "\n" for number in range(64)]
    (file := folder / "rows.jsonl").write_text("".join(rows))
    return str(file)
