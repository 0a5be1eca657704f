"""Write the sections of a card that say how the model was trained, and whose work it derives from."""

from typing import Any

from alambique.files import read_json
from alambique.formatting import counted
from alambique.models.lineage import ancestors
from alambique.models.resolve import ADAPTER_CONFIG
from alambique.release.card.escaping import text
from alambique.release.contents import Contents


def training_section(contents: Contents, context: int | None) -> list[str]:
    recipe, summary = contents.recipe, contents.summary
    if not recipe:
        return []
    optimizer = recipe.optimizer
    rates = [f"Muon at {optimizer.muon_lr:g}"] if optimizer.name == "muon" else []
    rates += [] if rates and recipe.lora else [f"AdamW at {optimizer.adamw_lr:g}"]
    kept = (
        f" (the weights are those of step {summary['kept_step']:,})" if summary["kept_step"] < summary["steps"] else ""
    )
    facts = {
        "Corpus": text(summary["corpus"]),
        "Corpus version": text(recipe.data.version or "not stated"),
        "Corpus fingerprint": f"`{summary['fingerprints']['data']}`",
        "Trained for": f"{summary['steps']:,} steps, {summary['tokens']:,} tokens{kept}",
        "Context": f"{context or 0:,} tokens",
        "Optimizer": f"{', '.join(rates)}; {recipe.schedule.name} schedule",
    }
    left_out = ["Context"] * (not context) + ["Trained for", "Optimizer"] * (not recipe.takes_steps)
    facts = {key: value for key, value in facts.items() if key not in left_out}
    if distill := recipe.distill:
        named = f"{text(summary['teacher'])} at `{summary['fingerprints']['teacher']}`"
        facts["Teacher"] = named if distill.teacher else "probabilities stored with the corpus"
        facts["Loss"] = f"{distill.ce_weight:g} CE + {distill.kl_weight:g} KL at temperature {distill.temperature:g}"
    table = ["| | |", "| --- | --- |", *(f"| {key} | {value} |" for key, value in facts.items())]
    limits = (
        "The model repeats what its corpus says, errors and prejudices included. It has had no safety training here."
    )
    return ["## Training", "\n".join(table), limits]


def credit(contents: Contents) -> str:
    terms = f"The weights are under the licence in LICENSE ({contents.licence.id})."
    model, base = contents.model, contents.base
    if base is None:
        return terms
    if base.hub_name:
        link = f"[{text(base.name)}](https://huggingface.co/{base.hub_name}/tree/{base.revision})"
        origin = f"{link}, the work of {text(base.hub_name.partition('/')[0])}"
    else:
        origin = f"{text(base.name)}, the work of its own authors"
    if model.is_adapter:
        change = _adapter_change(read_json(model.folder / ADAPTER_CONFIG))
        change += (
            " were trained; no weight of the base is included" if contents.adapter_only else " were merged into it"
        )
    elif contents.recipe and contents.recipe.lora:
        change = f"low-rank updates (rank {contents.recipe.lora.rank}) were trained and merged into it"
    elif model.reads_fields:
        change = "its vocabulary and layers may be cut, and heads were trained on it"
    elif contents.summary:
        change = "every weight was trained further"
    else:
        change = text(base.change[:1].lower() + base.change[1:].removesuffix("."))
    if contents.quants:
        change += f", and the GGUF weights are stored as {' and '.join(quant.upper() for quant in contents.quants)}"
    change += ", and the ONNX file is stored in int8" if "onnx" in contents.formats and contents.int8 else ""
    notice = " Its NOTICE is passed on." if contents.licence.notice else ""
    if adapted := base.adapted_vocabulary:
        source = f"{text(adapted.get('base'))} at revision {text(adapted.get('revision'))}"
        notice = f" Its vocabulary was adapted from {source}.{notice}"
    elif not base.hub_name and (first := next((each for each in ancestors(model) if each.hub_name), None)):
        notice = f" That model derives from {text(first.name)}, at revision {text(first.revision)}.{notice}"
    return f"{terms} They derive from {origin}, at revision `{base.revision}`.{notice} What was changed: {change}."


def _adapter_change(config: dict[str, Any]) -> str:
    targets = config.get("target_modules") or "its layers"
    layers = text(", ".join(map(str, targets)) if isinstance(targets, list) else targets)
    change = f"{text(config['peft_type'])} updates to {layers}"
    if config["peft_type"] == "LORA":
        change = f"low-rank updates (rank {text(config.get('r'))}, alpha {text(config.get('lora_alpha'))}) to {layers}"
    if isinstance(whole := config.get("modules_to_save"), list) and whole:
        change += f" and all of {text(', '.join(map(str, whole)))}"
    if isinstance(rows := config.get("trainable_token_indices"), dict) and rows:
        change += f" and the rows of {counted(max(map(len, rows.values())), 'new token')}"
    return change
