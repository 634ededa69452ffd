from pathlib import Path

import numpy as np

from orchestrator.store.media import MediaWriter, as_media
from orchestrator.store.run_folder import RunFolder
from tests.support.command import wait_until
from tests.support.toys import Points


class Steered(Points):
    """After a step it does what a file says: `wait` until that file changes, or `raise`. Another scales its loss."""

    def __init__(self, folder, api_key=None, media_in=None, **options):
        scale = Path(folder, "scale")
        super().__init__(magnitude=float(scale.read_text()) if scale.exists() else 1.0, **options)
        self.folder, self.api_key, self.media_in = Path(folder), api_key, media_in

    def after_step(self, model, step):
        if self.media_in:
            writer = MediaWriter(RunFolder(self.media_in), step)
            shade = step + 100 * (self.folder / "scale").exists()
            image = as_media("train_image", np.full((2, 3), shade, np.uint8))
            writer.write(step, [image, as_media("train_../é@" + "x" * 300, f"# {shade}\r<b>{self.api_key}</b>")])
            if step == 7:
                writer.write(2, [as_media("test_late", np.ones((1, 1)))])
        if (order := self.folder / f"at-{step}").exists():
            wait_until(lambda: order.read_text() != "wait")
            if order.read_text() == "raise":
                raise RuntimeError("a typo in the task")

    def metrics(self, outputs):
        return {"recall@5": 0.5, "undefined": float("nan"), "a/b": 1, "a_b": 2, "猫" * 100: 3}
