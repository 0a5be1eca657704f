"""Compare LoRA on a CPU, at the shape of Tucano-2b4, in transformers + peft in fp32 and in our frozen layers.

    python benchmarks/lora_cpu.py [--avx2]                           step time and peak memory; 16 GB of RAM, 8 of disk
    python benchmarks/lora_cpu.py --quality --data FILE --valid FILE  the share of the gain that int8 keeps, on SmolLM2

The weights are random, which changes neither time nor memory. Each contender has a process of its own, and this one
never imports torch: a child's peak memory would start from it.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import harness
import psutil

TUCANO = {
    "hidden_size": 2560,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "intermediate_size": 10240,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
TUCANO_PARAMETERS = 2_444_618_240
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
TOKENS = 128
SCORED_DOCUMENTS = 12
TIGHT_GB = 6


def build_checkpoint(work: Path, layers: int) -> None:
    """Write work/corpus.jsonl and work/base, a layer to a shard. The index comes last and marks it as complete."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    from alambique.data.tokens.train_tokenizer import save_tokenizer, train_tokenizer

    base = work / "base"
    base.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bcdfglmnprstv" for vowel in "aeiou"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(300)]
    texts = [" ".join(rng.choices(words, k=60)) + "." for _ in range(200)]
    (work / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    save_tokenizer(train_tokenizer(texts, 512), base)
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nRandom weights in the shape of Tucano-2b4.\n")

    shape = TUCANO | {"num_hidden_layers": layers}
    config = LlamaConfig.from_dict({**shape, "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"})
    config.save_pretrained(base)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    assert shape != TUCANO or model.num_parameters() == TUCANO_PARAMETERS
    shards: dict[str, dict[str, torch.Size]] = {}
    for name, weight in model.named_parameters():
        shards.setdefault(".".join(name.split(".")[:3]), {})[name] = weight.shape
    torch.manual_seed(0)
    weight_map: dict[str, str] = {}
    drawn: dict[tuple[str, torch.Size], torch.Tensor] = {}  # Every layer gets the same values, which saves a minute.
    for number, shapes in enumerate(shards.values(), 1):
        file, tensors = f"model-{number:05}-of-{len(shards):05}.safetensors", {}
        for name, shape in shapes.items():
            if (key := (name.split(".")[-2], shape)) not in drawn:
                drawn[key] = (torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=0.02)).bfloat16()
            tensors[name] = drawn[key]
        save_file(tensors, base / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shapes, file)
    index = {"metadata": {"total_size": 2 * model.num_parameters()}, "weight_map": weight_map}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))


def train_with_peft(base: Path, steps: int) -> None:
    """The recipe as one would write it without Alambique. Prints the clock after each step."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), lora).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-4)
    clocks = []
    for _ in range(steps):
        ids = torch.randint(TUCANO["vocab_size"], (1, TOKENS))
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clocks.append(time.perf_counter())
    print(json.dumps({"clocks": clocks}))


def step_seconds(clocks: list[float]) -> float:
    """The median, from the clock after each step. The first step, which warms up, has no reading before it."""
    return statistics.median(end - start for start, end in pairwise(clocks))


@contextmanager
def leaving_free(gigabytes: float) -> Iterator[None]:
    """Have another process hold all but so much of the free memory, or none of it for 0."""
    held = max(0, int(psutil.virtual_memory().available - 1e9 * gigabytes)) if gigabytes else 0
    command = sys.executable, "-c", f"import sys; held = b'x' * {held}; print(flush=True); sys.stdin.read()"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        yield


def compare_speed(work: Path, runs: Path, steps: int, layers: int) -> None:
    base, corpus = work / "base", work / "corpus.jsonl"
    if not (base / "model.safetensors.index.json").exists():
        harness.python(__file__, "--child", "build", "--work", work, "--layers", layers)
    print(f"{'':32}{'s/step':>8}{'peak GB':>9}{'speed':>8}{'memory':>8}")
    peer = harness.python(__file__, "--child", "peft", "--work", work, "--steps", steps)
    peer_seconds = step_seconds(peer.result["clocks"])

    def show(name: str, seconds: float, peak: int) -> None:
        ratios = f"{peer_seconds / seconds:7.2f}×{peak / peer.peak_bytes:7.2f}×"
        print(f"{name:32}{seconds:8.2f}{peak / 1e9:9.2f}{ratios}", flush=True)

    def train(frozen: str, precision: str, free_gb: float = 0) -> str:
        run = runs / (f"{frozen}-{precision}" + "-tight" * bool(free_gb))
        settings = {"lora.frozen": frozen, "train.precision": precision, "data.valid_tokens": TOKENS}
        options = "--base", base, "--data", corpus, "--steps", steps, "--out", run
        with leaving_free(free_gb):
            done = harness.alambique("train", "tucano-2b4-lora", *options, settings=settings)
        chosen = done.result["choices"]["precision"]
        seconds = step_seconds([line["seconds"] for line in harness.read_log(run)])
        way = chosen if frozen == "exact" else "one copy" if done.result["choices"]["one_copy"] else "two copies"
        show(f"alambique, {frozen}, {way}", seconds, done.peak_bytes)
        return chosen

    show("transformers + peft, fp32", peer_seconds, peer.peak_bytes)
    if train("exact", "auto") == "bf16":
        train("exact", "fp32")
    train("int8", "auto")
    train("int8", "auto", TIGHT_GB)


def show_other_peaks(work: Path, runs: Path) -> None:
    """Print the peak memory of the commands that use the exact adapter that `compare_speed` left."""
    for command, *arguments in (
        ["generate", "x", "--max-tokens", "4"],
        ["eval", "--text", str(work / "corpus.jsonl"), "--limit", "1"],
        ["release", "--version", "0.1.0", "--format", "gguf", "--force", "--out", str(runs / "release")],
    ):
        peak = harness.alambique(command, runs / "exact-auto", *arguments).peak_bytes
        print(f"{'alambique ' + command:40}{peak / 1e9:9.2f}", flush=True)


def compare_quality(data: Path, valid: Path, runs: Path, steps: int | None) -> None:
    def loss(model: object) -> float:
        return harness.alambique("eval", model, "--text", valid, "--limit", SCORED_DOCUMENTS).result["results"][0][
            "loss"
        ]

    before = loss(SMOLLM2)
    print(f"base   {before:.4f} nats a token", flush=True)
    gains = {}
    for mode in ("exact", "int8"):
        options = "--data", data, "--out", runs / mode, *(["--steps", steps] if steps else [])
        harness.alambique("train", "smollm2-135m-lora", *options, settings={"lora.frozen": mode})
        gains[mode] = before - loss(runs / mode)
        print(f"{mode:7}{before - gains[mode]:.4f}, a gain of {gains[mode]:.4f}", flush=True)
    if gains["exact"] <= 0:
        sys.exit("The exact adapter gained nothing, so there is no share to report. Train for more --steps.")
    print(f"int8 keeps {gains['int8'] / gains['exact']:.1%} of the gain")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "alambique-lora-cpu")
    parser.add_argument("--steps", type=int, help="default: 6, or the recipe's with --quality")
    parser.add_argument("--layers", type=int, default=TUCANO["num_hidden_layers"], help="fewer need less memory")
    parser.add_argument("--training-only", action="store_true", help="leave out generate, eval and release")
    parser.add_argument("--quality", action="store_true")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--valid", type=Path)
    parser.add_argument("--child", choices=["build", "peft"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.quality and not (args.data and args.valid):
        parser.error("--quality needs --data and --valid")
    if args.steps is not None and args.steps < 3:
        parser.error("--steps must be at least 3: the first is not timed")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    if args.child == "build":
        build_checkpoint(args.work, args.layers)
        print("{}")
    elif args.child == "peft":
        train_with_peft(args.work / "base", args.steps)
    else:
        work = args.work / f"{args.layers}-layers"
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as runs:
            harness.prepare(args, Path(runs))
            if args.quality:
                compare_quality(args.data, args.valid, Path(runs), args.steps)
            else:
                compare_speed(work, Path(runs), args.steps or 6, args.layers)
                if not args.training_only:
                    show_other_peaks(work, Path(runs))


if __name__ == "__main__":
    main()
