"""Put a card together from its front matter, the sections that every model has, and those of its kind."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from alambique.release.card.escaping import paragraphs, text
from alambique.release.card.evaluation import (
    confidence_section,
    forced_warning,
    gate_section,
    score_section,
    verdict_section,
)
from alambique.release.card.provenance import credit, training_section
from alambique.release.contents import Contents


@dataclass(frozen=True)
class Description:
    """Holds the parts of a card that depend on the kind of model. Each list is of Markdown paragraphs."""

    noun: str
    metadata: dict[str, str]
    tags: list[str]
    context: int | None  # The model was trained on this many tokens at most.
    confidence: str  # This phrase says what an answer's confidence is.
    figures: list[str]
    usage: list[str]


def model_card(contents: Contents, description: Description, folder: Path) -> str:
    sections = [
        f"---\n{yaml.safe_dump(_metadata(contents, description), allow_unicode=True, sort_keys=False)}---",
        f"# {contents.name} {contents.version}",
        *paragraphs(contents.description),
        _introduction(contents, description.noun),
        *forced_warning(contents),
        *verdict_section(contents, folder),
        *description.figures,
        *score_section(contents.scores, contents.summary),
        *confidence_section(contents, description.confidence),
        *gate_section(contents.gates),
        "## Use",
        *description.usage,
        *training_section(contents, description.context),
        "## Licence and credit",
        credit(contents),
        "Check the files with `sha256sum -c CHECKSUMS` or `alambique verify .`",
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(contents: Contents, description: Description) -> dict[str, Any]:
    base = contents.base
    found: dict[str, Any] = {"license": contents.licence.id, **description.metadata}
    if contents.licence.id == "other":
        found |= {"license_name": "other", "license_link": "LICENSE"}
    if base and base.hub_name:  # The Hub refuses a base_model that is not one of its own.
        same = base.hub_name == contents.model.hub_name or (contents.recipe and contents.recipe.repairs_rounding)
        relation = "adapter" if contents.adapter_only else "quantized" if same else "finetune"
        found |= {"base_model": base.hub_name, "base_model_relation": relation}
    return found | {"tags": ["alambique", *description.tags], "version": contents.version}


def _introduction(contents: Contents, noun: str) -> str:
    model, base, summary = contents.model, contents.base, contents.summary
    if model.is_adapter:
        trained = f" of {summary['trainable_parameters']:,} parameters" if summary else ""
        merged = "" if contents.adapter_only else ", merged into it"
        what = f"A {noun}{trained} for {text(model.base.name)}{merged}"
    elif not summary:
        what = f"The weights of {text(model.name)}, converted"
    else:
        origin = f"tuned from {text(base.name)}" if base else "trained from nothing but its corpus"
        what = f"A {noun} of {summary['parameters']:,} parameters, {origin}"
    teacher = (
        f" It was distilled from a teacher model named {text(summary['teacher'])}." if summary.get("teacher") else ""
    )
    return f"{what}. Made with Alambique.{teacher}"
