"""Turn Fashion-MNIST's four idx files into train.parquet and test.parquet, beside this script."""

import argparse
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from PIL import Image

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
SPLITS = {"train": "train", "test": "t10k"}


def read_idx(path):
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def as_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train-images-idx3-ubyte.gz and the other three")
    folder = parser.parse_args().folder
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": CLASSES}}
    for split, prefix in SPLITS.items():
        try:
            images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
            labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
        except OSError as error:
            parser.error(str(error))
        table = pa.table(
            {"image": [{"bytes": as_png(pixels), "path": ""} for pixels in images], "label": labels.astype(np.int64)},
            metadata={"huggingface": json.dumps({"info": {"features": features}})},
        )
        pyarrow.parquet.write_table(table, path := Path(__file__).with_name(f"{split}.parquet"))
        print(f"Wrote {len(table):,} images to {path}")


if __name__ == "__main__":
    main()
