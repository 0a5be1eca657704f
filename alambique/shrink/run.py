"""Run `alambique shrink`: plan a smaller shape, cut the model to it, and write a plain transformers folder."""

import logging
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alambique.data.files.finding import find_files
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import without_recipe
from alambique.data.rows.readers import Reading
from alambique.data.rows.split import split_off
from alambique.data.tokens.batches import Batch, by_length
from alambique.data.tokens.windows import ScoringSet, scoring_set
from alambique.errors import InputError
from alambique.files import atomic_folder, check_new_folder, write_json
from alambique.formatting import table
from alambique.models.derived import Inheritance
from alambique.models.resolve import ModelRef
from alambique.shrink.shapes import Shape, shape_within, stated_shape

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from alambique.shrink.pruning import Pruned, Tokens

CONTEXT = 256
CALIBRATION_TOKENS = 16_384
VALID_TOKENS = 2048  # These are among the documents that any recipe holds out, so healing is validated honestly.
BATCH_TOKENS = 1024
CROWDED = 0.5  # A vocabulary that takes more than this share of the parameters is worth cutting first.
ROWS = {
    "parameters": "parameters",
    "vocabulary_parameters": "of which the vocabulary",
    "layers": "layers",
    "hidden": "hidden size",
    "ffn": "feed-forward size",
    "heads": "attention heads",
    "kv_heads": "key-value heads",
    "read_tokens_per_second": "tokens read a second",
    "written_tokens_per_second": "tokens written a second",
}

Facts = dict[str, Any]

log = logging.getLogger(__name__)


def shrink(
    model: ModelRef,
    data: Sequence[str],
    out: Path,
    size: int | Mapping[str, int],
    columns: Mapping[Any, str] | None = None,
    device_name: str = "auto",
) -> Facts:
    """Write `model` to `out`, cut to a number of parameters or to the sizes given, and return what changed."""
    check_new_folder(out)
    parent, inheritance = Shape.of(model.check_language_model().config, model.name), Inheritance(model)
    shape = shape_within(parent, size) if isinstance(size, int) else stated_shape(parent, size)
    calibration, valid = _read(model, data, columns)

    import torch
    from transformers import AutoModelForCausalLM

    from alambique.kernels.devices import choose_device, choose_precision
    from alambique.kernels.fast.int16 import int16_products
    from alambique.models.pretrained import isolated, load_pretrained
    from alambique.shrink.pruning import prune

    device = choose_device(device_name)
    device = device if device.type == "cuda" else torch.device("cpu")  # The fits are in float64, which MPS lacks.
    in_bf16 = torch.autocast(device.type, torch.bfloat16, choose_precision(device) == "bf16")
    with isolated(), in_bf16, int16_products(device.type == "cpu"):
        network = _load(model).to(device).eval()
        parent = Shape.of(network.config.to_dict(), model.name)  # Merging an adapter may have untied the head.
        shape = shape_within(parent, size) if isinstance(size, int) else stated_shape(parent, size)
        config = type(network.config).from_dict(_settings(network, shape, range(shape.layers)))
        before = _facts(parent, network)
        after = _facts(shape, AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device).eval())
        log.info("%s", "\n".join(plan_lines(before, after)))
        if shape.embedding_parameters > CROWDED * shape.parameters:
            log.warning("The vocabulary takes over half of the parameters. `alambique vocab` can cut it first.")
        before["bpb"] = _bits_per_byte(network, valid)
        pruned = prune(network, list(_batches(calibration, device)), parent, shape)
        with atomic_folder(out) as scratch:
            _write(model, network, pruned, shape, scratch)
            after["bpb"] = _bits_per_byte(load_pretrained(scratch, out).to(device), valid)
            change = f"It was cut with Alambique from {parent.parameters:,} parameters to {shape.parameters:,}."
            inheritance.write(scratch, "A shrunk model", change, "Heal it by training before use.")
    found = {"before": before, "after": after, "kept_layers": pruned.layers, "calibration_tokens": calibration.tokens}
    return {"out": str(out), "parent": model.spec} | found


def plan_lines(before: Facts, after: Facts) -> list[str]:
    rows = [(words, f"{before[key]:,.0f}", f"{after[key]:,.0f}") for key, words in ROWS.items()]
    return table([("", "before", "after"), *rows])


def _read(model: ModelRef, data: Sequence[str], columns: Mapping[Any, str] | None) -> tuple[ScoringSet, ScoringSet]:
    """Return the rows on which importance is measured, and held-out ones."""
    corpus = Corpus("corpus", [file for spec in data for file in find_files(spec)], Reading(columns=columns))
    with without_recipe():
        split = split_off([corpus], [], VALID_TOKENS)
        documents = next(corpus.blocks(split.held_out)).documents[:CALIBRATION_TOKENS]
    context = min(CONTEXT, model.context or CONTEXT)
    calibration = scoring_set(documents, model.vocabulary, context, CALIBRATION_TOKENS)
    valid = scoring_set(split.valid["corpus"], model.vocabulary, context, VALID_TOKENS)
    if not (calibration.rows and valid.rows):
        raise InputError(f"{data[0]}: too little text to measure importance on. Add more.")
    # A long document's windows overlap by half, which would only repeat the same tokens.
    owners = calibration.owners
    return ScoringSet([row for n, row in enumerate(calibration.rows) if (n - owners.index(owners[n])) % 2 == 0]), valid


def _batches(scored: ScoringSet, device: "torch.device") -> Iterator["Tokens"]:
    import torch

    rows = sorted(scored.rows, key=lambda row: len(row[0]))
    for places in by_length([len(inputs) for inputs, _ in rows], BATCH_TOKENS):
        ids = torch.from_numpy(Batch([rows[place] for place in places]).padded()[0])
        real = torch.arange(ids.shape[1]) < torch.tensor([[len(rows[place][0])] for place in places])
        yield ids.to(device), real.to(device)


def _load(model: ModelRef) -> "PreTrainedModel":
    from alambique.models.adapted import merged_by_peft
    from alambique.models.pretrained import load_pretrained

    if model.is_adapter:
        return merged_by_peft(model.base.fetch(), model.fetch())
    return load_pretrained(model.fetch(), model.name)


def _facts(shape: Shape, network: "PreTrainedModel") -> Facts:
    from alambique.vocab.timing import seconds_per_token

    read, written = seconds_per_token(network, min(64, network.config.max_position_embeddings // 2))
    sizes = {key: getattr(shape, key) for key in ("parameters", "layers", "hidden", "ffn", "heads", "kv_heads")}
    speeds = {"read_tokens_per_second": 1 / read, "written_tokens_per_second": 1 / written}
    return sizes | {"vocabulary_parameters": shape.embedding_parameters} | speeds


def _bits_per_byte(network: "PreTrainedModel", valid: ScoringSet) -> float:
    from alambique.kernels.fast import speed_up
    from alambique.trainer.scoring import document_nats

    speed_up(network)
    return float(document_nats(network, valid, network.device, BATCH_TOKENS).sum()) / math.log(2) / sum(valid.bytes)


def _settings(network: "PreTrainedModel", shape: Shape, layers: Sequence[int]) -> Facts:
    settings = network.config.to_diff_dict() | shape.settings() | {"dtype": "float32"}
    if kinds := settings.get("layer_types"):
        settings["layer_types"] = [kinds[index] for index in layers]
    return settings


def _write(model: ModelRef, network: "PreTrainedModel", pruned: "Pruned", shape: Shape, out: Path) -> None:
    from safetensors.torch import save_file

    weights = {name: tensor.contiguous().cpu() for name, tensor in pruned.weights.items()}
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    write_json(out / "config.json", _settings(network, shape, pruned.layers))
    model.vocabulary.save(out)
    for folder in (model.base.folder, model.folder):
        if (folder / "generation_config.json").is_file():
            shutil.copyfile(folder / "generation_config.json", out / "generation_config.json")
