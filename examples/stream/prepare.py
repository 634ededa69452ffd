"""Writes shards of made-up text, of uneven length, to a folder or a bucket: python prepare.py s3://bucket/text"""

import json
import random
import sys

from pyarrow import fs

SYLLABLES = {
    "dutch": ["de", "ge", "en", "ij", "sch", "aa", "ver", "oe", "ten", "la"],
    "finnish": ["ka", "ssa", "ää", "ki", "tu", "nen", "yy", "lla", "ta", "en"],
    "italian": ["zio", "ne", "la", "tto", "co", "re", "gli", "ta", "di", "ver"],
}


def write_shards(location, train=64, validation=4, most_rows=750):
    filesystem, path = fs.FileSystem.from_uri(location) if "://" in location else (fs.LocalFileSystem(), location)
    filesystem.create_dir(path)
    generator = random.Random(0)
    for split, shards in {"train": train, "validation": validation}.items():
        for shard in range(shards):
            with filesystem.open_output_stream(f"{path}/{split}-{shard:03}.jsonl.gz") as stream:
                for language in generator.choices(list(SYLLABLES), k=generator.randint(most_rows // 3, most_rows)):
                    words = ("".join(generator.choices(SYLLABLES[language], k=3)) for _ in range(3))
                    stream.write(f"{json.dumps({'text': ' '.join(words), 'language': language})}\n".encode())


if __name__ == "__main__":
    write_shards(sys.argv[1])
