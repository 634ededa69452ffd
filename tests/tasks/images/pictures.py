"""Small image data sets, and the task and config that read them."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from click.testing import CliRunner
from PIL import Image

from orchestrator import cli
from orchestrator.config.data import DataConfig
from orchestrator.tasks.images.task import ImagesTask

EVERY_AUGMENTATION = {"crop": 0.5, "shift": 1, "flip": True, "brightness": 0.2, "contrast": 0.2}


def noise(seed, height=12, width=12):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def flat(level):
    """An image that is known by its one grey level."""
    return encoded(np.full((4, 4), level, np.uint8))


def write(root, files):
    """`files` gives each path its bytes, or a grey level."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(flat(content) if isinstance(content, int) else content)
    return root


def tinted(root, classes=("blue", "green", "red"), each=7):
    """Noise that is brighter in the class's own channel."""
    files = {}
    for number, name in enumerate(classes):
        for place in range(each):
            pixels = noise(100 * number + place) // 2
            pixels[..., ["red", "green", "blue"].index(name)] += 100
            files[f"{name}/{place}.png"] = encoded(pixels)
    return write(root, files)


def write_parquet(path, levels, names=None, **columns):
    images = [{"bytes": flat(level) if isinstance(level, int) else level, "path": None} for level in levels]
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"image": images, **columns}, metadata={"huggingface": json.dumps(features)} if names else None)
    pyarrow.parquet.write_table(table, path, row_group_size=3)
    return path


def open_task(train, options=None, data_state=None, origin=None, estimate=False, **data):
    data = DataConfig(**{"train": str(train), "validation": None, **data})
    return ImagesTask(data, options or {}, 0, data_state, origin=origin, estimate=estimate)


def contents(task, dataset=None):
    """The grey level and class of each flat image."""
    examples = task.dataset("train") if dataset is None else dataset
    return [(int(pixels[0, 0, 0]), task.data_state["classes"][target]) for pixels, target in examples]


def config(train, output, options=None, **training):
    settings = {"duration": "5 steps", "global_batch_size": 6, "precision": "float64", "log_every": "1 step"}
    return {
        "task": {"name": "images", "options": options or {}},
        "data": {"train": str(train)},
        "training": settings | training,
        "optimizer": {"name": "sgd", "lr": 0.002, "options": {"momentum": 0.9}},
        "resources": {"gpus": "none"},
        "output": str(output),
    }


def invoke(*arguments, status=0):
    outcome = CliRunner().invoke(cli.main, list(map(str, arguments)))
    assert outcome.exit_code == status, (outcome.output, outcome.exception)
    return outcome
