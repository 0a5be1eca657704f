"""Multiple choice beside lm-evaluation-harness: the same file, prompt, model and precision (fp32).

Needs `pip install lm_eval`. The file has llm-foundry's fields: query, choices, gold. Loading is not timed.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import harness

PROMPT = "{question}\nAnswer:"


def ours(given: argparse.Namespace) -> dict[str, Any]:
    from alambique.backends.loaded import LoadedModel
    from alambique.config.exams import ExamSpec
    from alambique.evals.tasks.choices import choices_exam
    from alambique.models.resolve import resolve

    loaded = LoadedModel(resolve(given.model))
    assert loaded.network
    started = time.perf_counter()
    marks = choices_exam(ExamSpec(task="choices", data=given.data, prompt=PROMPT, limit=given.limit)).mark(loaded)
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "right": marks.earned.tolist(), "norm": marks.figures["accuracy_norm"]}


def peer(given: argparse.Namespace) -> dict[str, Any]:
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    from alambique.kernels.devices import choose_device
    from alambique.models.resolve import resolve

    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": given.data}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": PROMPT.replace("{question}", "{{query}}"),
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "num_fewshot": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    folder = str(resolve(given.model).fetch())
    model = HFLM(folder, dtype="float32", device=choose_device().type, batch_size=given.peer_batch)
    tasks = {"local": ConfigurableTask(config=task)}
    started = time.perf_counter()
    found = lm_eval.evaluate(model, tasks, limit=given.limit, bootstrap_iters=0)
    seconds, samples = time.perf_counter() - started, sorted(found["samples"]["local"], key=lambda s: s["doc_id"])
    return {
        "seconds": seconds,
        "right": [s["acc"] for s in samples],
        "norm": found["results"]["local"]["acc_norm,none"],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--limit", type=int, default=10**9, help="the first N questions")
    parser.add_argument("--peer-batch", type=int, default=32)
    parser.add_argument("--contender", choices=["ours", "peer"], help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contender:
        print(json.dumps({"ours": ours, "peer": peer}[given.contender](given)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        harness.prepare(given, Path(scratch))
        flags = "--data", given.data, "--model", given.model, "--limit", given.limit, "--peer-batch", given.peer_batch
        mine, theirs = (harness.python(__file__, *flags, "--contender", name).result for name in ("ours", "peer"))
    for name, result in (("alambique", mine), ("lm-eval", theirs)):
        accuracy = sum(result["right"]) / len(result["right"])
        print(f"{name}: accuracy {accuracy:.2%}, by length {result['norm']:.2%}, {result['seconds']:.1f} s")
    differing = sum(a != b for a, b in zip(mine["right"], theirs["right"], strict=True))
    print(f"marked differently: {differing} of {len(mine['right']):,} questions")
    print(f"ratio: {theirs['seconds'] / mine['seconds']:.2f}x as fast")


if __name__ == "__main__":
    main()
