"""Seconds to the first step, and peak memory, on 200 MB and on 2 GB of text, from an empty cache.

The corpora repeat --data with each copy's documents made distinct. A second pass reads each corpus to its end,
as an epoch would, to show that nothing else grows with it.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import harness

from alambique.data.files.finding import find_files
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.readers import Reading, read_file

FILES = 4


def write_corpus(folder: Path, texts: list[str], size: float) -> None:
    folder.mkdir()
    rows = [json.dumps(text, ensure_ascii=False)[1:].encode() for text in texts]
    for index in range(FILES):
        with (folder / f"{index}.jsonl").open("wb") as file:
            copy = 0
            while file.tell() < size / FILES:
                file.write(b'{"text": "%d.%d %s}\n' % (index, copy, rows[copy % len(rows)]))
                copy += 1


def main() -> None:
    if sys.argv[1:2] == ["--read"]:
        blocks = Corpus("corpus", find_files(sys.argv[2]), Reading()).blocks({})
        print(json.dumps({"documents": sum(len(block.documents) for block in blocks)}))
        return
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--sizes", type=float, nargs=2, default=[2e8, 2e9])
    given = parser.parse_args()
    texts = [document.text for file in find_files(given.data) for document in read_file(file, Reading(), Counter())]
    peaks = []
    for size in given.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            harness.prepare(given, work)
            write_corpus(work / "corpus", texts, size)
            done = harness.alambique(
                "train", "mangaba-nano-1m", "--data", work / "corpus", "--steps", 60, "--out", work / "run"
            )
            read = harness.python(__file__, "--read", work / "corpus")
            print(
                f"{size / 1e6:,.0f} MB: first step after {harness.read_log(work / 'run')[0]['seconds']:.1f} s, "
                f"peak {done.peak_bytes / 1e6:,.0f} MB; all {read.result['documents']:,} documents read in "
                f"{read.seconds:.0f} s, peak {read.peak_bytes / 1e6:,.0f} MB",
                flush=True,
            )
            peaks.append((done.peak_bytes, read.peak_bytes))
    training, reading = (large / small for small, large in zip(*peaks, strict=True))
    print(f"ratio of peaks, large to small: training {training:.2f}, reading {reading:.2f}")


if __name__ == "__main__":
    main()
