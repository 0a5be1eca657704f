"""Measure tokens a second in whole steps, Muon included, against transformers' Trainer with AdamW on that shape.

The peer tries each batch in each precision that the hardware has; the headline ratio is at its best of them.
"""

import tempfile
from pathlib import Path

import harness

PEER = Path(__file__).with_name("peer_trainer.py")
SETTINGS = {"train.valid_steps": 10**6, "data.valid_tokens": 500}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--recipe", default="mangaba-nano-1m")
    parser.add_argument("--batches", type=int, nargs="+", default=[2, 4, 8, 16], help="rows at once")
    parser.add_argument("--rows", type=int, help="rows a step, reached by accumulation; by default one batch")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precisions", nargs="+", choices=("fp32", "bf16"), help="try only these for the peer")
    parser.add_argument("--fp32", action="store_true", help="also run without train.int16")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        harness.prepare(given, work)
        harness.alambique("tokenizer", "--data", given.data, "--out", work / "tokenizer")
        shared = "--data", given.data, "--tokenizer", work / "tokenizer", "--steps", given.steps
        variants = {"Alambique": "auto"} | ({"Alambique without int16": "false"} if given.fp32 else {})
        ours, found = {}, []
        for batch in given.batches:
            rows = given.rows or batch
            for name in (name for name in variants if (name, rows) not in ours):
                run, settings = work / f"{name} {rows}", SETTINGS | {"train.batch": rows, "train.int16": variants[name]}
                done = harness.alambique("train", given.recipe, *shared, "--out", run, settings=settings)
                chosen, ours[name, rows] = done.result["choices"]["precision"], harness.tokens_per_second(run)
                print(f"{rows:3} rows a step  {name}, {chosen}: {ours[name, rows]:,.0f} tokens/s", flush=True)
            for precision in given.precisions or sorted({"fp32", chosen}):
                options = "--batch", batch, "--accumulate", rows // batch, "--precision", precision
                speed = harness.python(PEER, "--recipe", given.recipe, *shared, *options).result["tokens_per_second"]
                print(f"{rows:3} rows a step  Trainer {precision}, {batch} at once: {speed:,.0f} tokens/s", flush=True)
                found.append((speed, rows, precision))
    speed, rows, precision = max(found)
    for name in variants:
        print(f"{name} against the Trainer's best ({rows} rows a step, {precision}): {ours[name, rows] / speed:.2f}x")


if __name__ == "__main__":
    main()
