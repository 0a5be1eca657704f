"""Tell the user about a run's data and its outcome."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from alambique.data.rows.split import describe_dropped
from alambique.data.tokens.batches import Mixture
from alambique.data.tokens.windows import ScoringSet
from alambique.errors import InputError
from alambique.formatting import counted
from alambique.runs.folder import Summary

MANY_EPOCHS = 4  # up to here repeated text is nearly as good as new (Muennighoff et al., arXiv 2305.16264)
OVERFIT_NATS = 0.01

log = logging.getLogger(__name__)


def describe_data(mixture: Mixture, valid: Mapping[str, ScoringSet], longer: str) -> dict[str, dict[str, Any]]:
    """Tokenise each source's first shard and report on it. Returns the facts, by source.

    `longer` is the advice for rows that are longer than the context.
    """
    facts = {}
    for name, stream in mixture.streams.items():
        shard = stream.shards.get(0)
        assert shard is not None
        counts: Counter[str] = shard.counts
        dropped = describe_dropped(counts)
        if shard.last and not len(shard):
            advice = longer if counts["too long"] else "Give more text than the validation set has."
            raise InputError(f"source {name} has nothing to train on ({dropped}). {advice}")
        total = counts["tokens"] * (1 if shard.last else max(1, stream.shards.corpus.size / max(counts["chars"], 1)))
        size = f"{counted(counts['documents'], 'document')}, {counts['tokens']:,} tokens"
        more = "" if shard.last else f" in its first shard, of about {total:.2g} in all"
        log.info("Source %s: %s%s%s.", name, size, more, f"; left out: {dropped}" if dropped else "")
        if too_long := _too_long(counts):
            log.warning("Source %s%s: %s. %s", name, "" if shard.last else ", first shard", too_long, longer)
        if counts["unknown"]:
            log.warning(
                "Source %s: %d tokens are <unk>, text that the tokenizer cannot spell.", name, counts["unknown"]
            )
        facts[name] = {"corpus_tokens": round(total), "first_shard": dict(+counts)}
    for name, scored in valid.items():
        if not scored.rows:
            raise InputError(f"the validation set {name} has nothing to score. Give conversations with answers.")
    documents, tokens = sum(len(s.bytes) for s in valid.values()), sum(sum(s.targets) for s in valid.values())
    log.info("Validation: %s, %s tokens.", counted(documents, "document"), f"{tokens:,}")
    return facts


def _too_long(counts: Mapping[str, int]) -> str:
    causes = {"too long": "left out, since an answer is never cut", "shortened": "learned without the last turns"}
    said = [f"{counted(counts[key], 'row')} {words}" for key, words in causes.items() if counts.get(key)]
    return f"longer than data.context: {', and '.join(said)}" if said else ""


def warn_of_repeats(facts: Mapping[str, Any], weights: Mapping[str, float], planned_tokens: float) -> bool:
    """Warn of each source that the budget repeats many times, and return whether there was one."""
    epochs = {
        name: planned_tokens * weight / sum(weights.values()) / max(facts[name]["corpus_tokens"], 1)
        for name, weight in weights.items()
    }
    repeated = {name: count for name, count in epochs.items() if count > MANY_EPOCHS}
    for name, count in repeated.items():
        log.warning(
            "This budget repeats source %s about %.0f times, so the model may learn it by heart. "
            "More text or a shorter budget would be better spent.",
            name,
            count,
        )
    return bool(repeated)


def warn_of_outcome(summary: Summary) -> None:
    for name, facts in summary.get("sources", {}).items():
        total = _too_long(facts.get("all_shards", {}))
        if total and total != _too_long(facts["first_shard"]):
            log.warning("Source %s, all shards that were read: %s.", name, total)
    # A field student's loss rises as it grows too sure, which its calibration then undoes.
    if summary["last_valid_loss"] > summary["best_valid_loss"] + OVERFIT_NATS and "dev_loss" not in summary:
        kept = summary["kept_step"] == summary["best_step"]
        log.warning(
            "Validation ended at %.3f, worse than its best, %.3f at step %d. %s",
            *(summary[key] for key in ("last_valid_loss", "best_valid_loss", "best_step")),
            "The best weights were kept." if kept else "Add data, or use --set train.keep=best.",
        )
    if summary.get("beat_base") is False:
        log.warning(
            "Training never beat the base (validation loss %.4f against %.4f)%s.",
            summary["valid_loss"],
            summary["base_valid_loss"],
            ", so `release` will ask for --force"
            if "[lora]" in summary["settings"] and summary["objective"] == "lm"
            else "",
        )
    if summary.get("valid_bpb", 0) > 8:
        log.warning(
            "At %.1f bits per byte the model is worse than guessing. Lower its learning rates.", summary["valid_bpb"]
        )
