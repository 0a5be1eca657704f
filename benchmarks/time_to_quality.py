"""How soon `alambique train` reaches what transformers' Trainer with AdamW reaches in ten minutes.

The peer gets the best of three learning rates, judged on --valid itself, and its start-up is free. Ours is timed
from process start to exit with an empty cache, so tokenizer, shards and compiled kernels are all paid for.
"""

import os
import tempfile
from pathlib import Path

import harness

PEER = Path(__file__).with_name("peer_trainer.py")
RECIPE = "mangaba-nano-1m"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--valid", required=True)
    parser.add_argument("--minutes", type=float, default=10, help="the peer's time, for each learning rate")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0015, 0.003, 0.006])
    parser.add_argument("--batch", type=int, default=4, help="the peer's rows a step")
    parser.add_argument("--shares", type=float, nargs="+", default=[1 / 3], help="our budgets, of the peer's")
    parser.add_argument("--keep", type=Path, help="keep the runs in this new folder")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = given.keep or Path(scratch)
        harness.prepare(given, work)
        ours = []
        for share in given.shares:
            run, os.environ["ALAMBIQUE_CACHE"] = work / f"ours-{share}", str(work / f"cache-{share}")
            done = harness.alambique(
                "train", RECIPE, "--data", given.data, "--minutes", share * given.minutes, "--out", run
            )
            ours.append((done.seconds, harness.bits_per_byte(run, given.valid)))
            print(
                f"Alambique, {done.seconds:.0f} s: {done.result['tokens']:,} tokens, {ours[-1][1]:.4f} bits per byte",
                flush=True,
            )
        shared = "--recipe", RECIPE, "--data", given.data, "--tokenizer", run / "model", "--minutes", given.minutes
        shared += "--batch", given.batch, "--precision", done.result["choices"]["precision"]
        peers = []
        for rate in given.rates:
            peer = harness.python(PEER, *shared, "--lr", rate, "--out", work / f"peer-{rate}")
            peers.append(harness.bits_per_byte(work / f"peer-{rate}", given.valid))
            print(f"Trainer at {rate}: {peer.result['tokens']:,} tokens, {peers[-1]:.4f} bits per byte", flush=True)
    if reached := [seconds for seconds, bpb in ours if bpb <= min(peers)]:
        print(f"ratio: {min(peers):.4f} was reached in {min(reached) / (60 * given.minutes):.2f} of the Trainer's time")
    else:
        print(f"ratio: {min(peers):.4f} was not reached in {max(given.shares):.2f} of the Trainer's time")


if __name__ == "__main__":
    main()
