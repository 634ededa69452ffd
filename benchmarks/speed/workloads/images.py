"""A folder of JPEGs, through the images task. The network sees them so small that loading shows.

They are 256 cuts from photographs, each of 500 × 375 pixels, as is typical of ImageNet. Each is linked into 32 places,
so that an epoch is long, and into every class, so that the loss never nears 0 and its slow subnormal numbers.
Everyone has our decoder and our CNN, at 32 × 32 pixels with a global batch of 64, and as many loader processes as
`training.loader_processes: auto` gives. On GPUs that is 128 × 128 pixels and 128 images for each worker.
"""

import importlib.util
import os
import random
from pathlib import Path

from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from benchmarks.speed.workloads.workload import Workload
from orchestrator.tasks.images.classifier import Classifier, cnn
from orchestrator.tasks.images.framing import Framing

CLASSES, STORED_SIZE = ["a", "b", "c", "d"], (500, 375)


class Folder(Dataset):
    def __init__(self, path, framing):
        self.files, self.framing = sorted(path.glob("*/*.jpg")), framing

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        return self.framing.pixels(file.read_bytes()).copy(), CLASSES.index(file.parent.name)


class Images(Workload):
    title = "image folder"

    def __init__(self, folder, options, device, workers, pictures=256, links=32):
        self.device, self._folder, self.adamw = device, folder / "images", {"lr": 1e-4, "options": {}}
        side, self.global_batch_size = (128, 128 * workers) if device == "cuda" else (32, 64)
        self.size, self.micro_batch_size = pictures * links, self.global_batch_size // workers
        spare_cores = len(os.sched_getaffinity(0)) // workers - 1
        self.loader_processes = min(max(spare_cores, 1), 8) if device == "cuda" else 1
        self._framing = Framing(
            height=side,
            width=side,
            channels=3,
            resized=(side, side),
            resample=Image.Resampling.BILINEAR,
            mean=[0.5] * 3,
            deviation=[0.5] * 3,
        )

        source = options.photos or Path(importlib.util.find_spec("sklearn").origin).with_name("datasets") / "images"
        photos, chance = sorted(source.glob("*.jpg")), random.Random(0)
        for name in CLASSES:
            (self._folder / name).mkdir(parents=True)
        for number in range(pictures):
            _cut(photos[number % len(photos)], chance).save(picture := folder / f"{number}.jpg", quality=90)
            for link in range(links):
                (self._folder / CLASSES[link % len(CLASSES)] / f"{number:04}{link:02}.jpg").hardlink_to(picture)

    def config(self):
        return {
            "task": {"name": "images", "options": {"image_size": self._framing.height, "colour": "rgb"}},
            "data": {"train": str(self._folder), "validation": None},
        }

    def model(self):
        return Classifier(cnn(self._framing, len(CLASSES), dropout=0.0), self._framing, CLASSES)

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    def dataset(self):
        return Folder(self._folder, self._framing)

    def tuned_batches(self, epochs, device):
        """One loader for all epochs, so that its processes never start again or run dry."""
        loader = DataLoader(
            self.dataset(),
            batch_sampler=(rows for epoch in epochs for rows in epoch.tolist()),
            num_workers=self.loader_processes,
            prefetch_factor=4,
            pin_memory=device.type == "cuda",
        )
        for batch in loader:
            yield [tensor.to(device, non_blocking=True) for tensor in batch]


def _cut(path, chance):
    with Image.open(path) as photo:
        left, top = (chance.uniform(0, side / 8) for side in photo.size)
        right, bottom = (side - chance.uniform(0, side / 8) for side in photo.size)
        return photo.convert("RGB").resize(STORED_SIZE, Image.Resampling.BILINEAR, (left, top, right, bottom))
