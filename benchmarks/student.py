"""Compare `laptop-student` with `mangaba-nano-1m` given twice the time, in bits per byte on --valid.

Each is timed from process start to exit with an empty cache, so its tokenizer, shards and kernels are paid for.
"""

import os
import tempfile
from pathlib import Path

import harness


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True, type=os.path.abspath)
    parser.add_argument("--valid", required=True)
    parser.add_argument("--minutes", type=float, default=2, help="laptop-student's time")
    parser.add_argument("--earlier", type=Path, help="a checkout whose code runs mangaba-nano-1m")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, scores = Path(scratch), []
        harness.prepare(given, work)
        contenders = ("laptop-student", given.minutes, None), ("mangaba-nano-1m", 2 * given.minutes, given.earlier)
        for recipe, minutes, checkout in contenders:
            os.environ["ALAMBIQUE_CACHE"] = str(work / f"cache-{recipe}")
            options = "--data", given.data, "--minutes", minutes, "--out", work / recipe
            done = harness.alambique("train", recipe, *options, checkout=checkout)
            scores.append(harness.bits_per_byte(work / recipe, given.valid))
            figures = f"{done.seconds:4.0f} s {done.result['tokens']:11,} tokens {scores[-1]:.4f} bits per byte"
            print(f"{recipe:16}{figures}", flush=True)
    print(f"ratio of bits per byte, in half the time: {scores[0] / scores[1]:.3f}")


if __name__ == "__main__":
    main()
