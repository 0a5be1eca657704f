"""Describe a language model on its card: its validation loss, and how to prompt it in each format."""

from alambique.models.adapter_files import read_adapter_config
from alambique.release import gguf
from alambique.release.card.escaping import text
from alambique.release.card.page import Description
from alambique.release.card.usage import usage
from alambique.release.contents import Contents


def describe_language_model(contents: Contents) -> Description:
    model, formats = contents.model, contents.formats
    library = "peft" if "adapter" in formats else "transformers" if "transformers" in formats else "gguf"
    is_lora = model.is_adapter and read_adapter_config(model.folder)["peft_type"] == "LORA"
    lines = gguf.card_section(contents.gguf_files, contents.name, contents.has_modelfile) if "gguf" in formats else []
    files = ["## GGUF files", "\n".join(lines)] if lines else []
    return Description(
        noun="LoRA adapter" if is_lora else "peft adapter" if model.is_adapter else "language model",
        metadata={"library_name": library, "pipeline_tag": "text-generation"},
        tags=[*(["lora"] if is_lora else []), *(["gguf"] if {"gguf", "gguf-adapter"} & set(formats) else [])],
        context=contents.recipe.data.context if contents.recipe else None,
        confidence="the product of its tokens' probabilities",
        figures=_figures(contents),
        usage=[*usage(contents), *files],
    )


def _figures(contents: Contents) -> list[str]:
    summary = contents.summary
    if not summary:
        return []
    rows = [("Validation, after training", summary["valid_loss"], summary["valid_bpb"])]
    if "base_valid_loss" in summary:
        rows.insert(0, ("Validation, before training", summary["base_valid_loss"], summary["base_valid_bpb"]))
    rows += [
        (f"Validation, source {text(name)}", source["valid_loss"], source["valid_bpb"])
        for name, source in summary["sources"].items()
        if "valid_loss" in source
    ]
    table = ["| Text | Loss (nats a token) | Bits per byte |", "| --- | --- | --- |"]
    table += [f"| {label} | {loss:.4f} | {bpb:.4f} |" for label, loss, bpb in rows]
    remarks = ["Lower is better. Validation text was kept out of training. Measured before any GGUF quantisation."]
    if contents.recipe and contents.recipe.lora and contents.recipe.lora.frozen == "int8":
        remarks.append("Validation ran on the base in int8, as training did.")
    if summary.get("beat_base") is False:
        remarks.append("**Training did not improve on the base's validation loss.**")
    return ["## Measured", "\n".join(table), " ".join(remarks)]
