"""The real llama.cpp programs, as functions. `bin` is the folder that the `llama_cpp` fixture gives."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

# An f16 cache and flash attention round differently from transformers, enough to flip near-ties.
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
# A second thread spins while it waits, which costs more than it gives on a busy runner.
QUICK = ["-t", "1", "--no-warmup", "--fit", "off"]


def run(program, *arguments, stdin=b""):
    done = subprocess.run([program, *map(str, arguments)], input=stdin, capture_output=True, timeout=300)
    out, err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert done.returncode == 0, f"{program.name} exited with {done.returncode}:\n{err[-3000:]}"
    return out, err


def run_to(last_words, program, *arguments):
    """llama.cpp prints through a thread that it does not wait for at exit, so a busy machine may lose the end."""
    for _ in range(5):
        out, err = run(program, *arguments)
        if last_words in out + err:
            return out, err
    raise AssertionError(f"{program.name} never printed {last_words!r}:\n{err[-3000:]}")


def _model(gguf, lora):
    return ["-m", gguf, *QUICK, "--no-escape", *(["--lora", lora] if lora else [])]


def tokenize(bin, gguf, text):
    """The ids of `text`, with BOS if the file asks for one; a special token's spelling becomes that token."""
    out, _ = run(bin / "llama-tokenize", "-m", gguf, "--ids", "--no-escape", "--stdin", stdin=text.encode())
    return json.loads(out)


def greedy(bin, gguf, prompt, n, lora=None):
    """The text of up to `n` tokens after `prompt`, without the prompt and without special tokens."""
    options = ["-n", n, "-c", 512, "--temp", 0, "-no-cnv", "--no-display-prompt"]
    out, _ = run_to("total time", bin / "llama-completion", *_model(gguf, lora), *EXACT, *options, "-p", prompt)
    return out.removesuffix("\n\n").removesuffix(" [end of text]\n")


def logits(bin, gguf, prompt, lora=None):
    """The logits of the token after `prompt`: (vocabulary,)."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["-c", 512, "--save-logits", "--logits-output-dir", folder]
        run(bin / "llama-debug", *_model(gguf, lora), *EXACT, *options, "-p", prompt)
        return np.fromfile(Path(folder) / f"llamacpp-{Path(gguf).stem}.bin", np.float32)


def perplexity(bin, gguf, text, context=128, chunks=4, lora=None):
    """Perplexity over the second half of each of the first `chunks` windows. `text` must fill at least two."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "text.txt"
        file.write_bytes(text.encode())
        options = ["-c", context, "-b", context, "--chunks", chunks, "-f", file]
        out, err = run_to("Final estimate", bin / "llama-perplexity", *_model(gguf, lora), *options)
    found = re.search(r"Final estimate: PPL = ([\d.]+)", out + err)
    assert found, err[-3000:]
    return float(found[1])
