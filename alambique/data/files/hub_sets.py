"""Choose the files of a Hub data set's config and split, as its card declares them or as their names imply."""

import logging
import posixpath
import re
from contextlib import suppress
from typing import Any

import yaml

from alambique.data.files.classes import Classes, declared_classes
from alambique.data.files.splits import KEYWORDS, SERVED_BY, Purpose, purpose_of
from alambique.errors import InputError
from alambique.formatting import counted, first_few
from alambique.hub import Dataset, matches

Splits = dict[str, list[str]]  # It maps a split's name to its files.

SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")

log = logging.getLogger(__name__)


def chosen_files(dataset: Dataset, files: list[str], purpose: Purpose) -> list[str]:
    """Return those of `files` that the spec names. What it leaves out is the default config, and `purpose`'s split."""
    config, _, split = (part.strip() for part in dataset.part.partition(":"))
    if dataset.pattern and not dataset.part:
        _warn_of_held_out(dataset, files, purpose)
        return files
    configs = _configs(dataset)
    if dataset.pattern and not config:
        splits = _implied_splits(files)
    else:
        config = _config_name(dataset, configs, config)
        splits = _declared_splits(dataset, configs.get(config, {}), files)
    split = _split_name(dataset, config, splits, split, purpose)
    if not splits[split]:
        raise InputError(f"{dataset.name}#{config}:{split} has no file of a kind that Alambique reads.")
    if len(splits[split]) < len(files):
        others = f" Its other splits are {first_few([name for name in splits if name != split], 12)}."
        shown = dataset.name, config, split, counted(len(splits[split]), "file"), others if len(splits) > 1 else ""
        log.info("Reading %s#%s:%s (%s).%s", *shown)
    return splits[split]


def card_classes(dataset: Dataset) -> Classes:
    """Return the class names that the card declares for the config, or for all configs alike."""
    with suppress(InputError):  # A path after the name is the way round a card that cannot be read.
        described = _card(dataset).get("dataset_info")
        infos = [each for each in (described if isinstance(described, list) else [described]) if isinstance(each, dict)]
        by_config = {each.get("config_name", "default"): declared_classes(each.get("features")) for each in infos}
        if len(set(by_config.values())) == 1:
            return next(iter(by_config.values()))
        if by_config and (dataset.part or not dataset.pattern):
            return by_config.get(_config_name(dataset, _configs(dataset), dataset.part.partition(":")[0].strip()), ())
    return ()


def _card(dataset: Dataset) -> dict[str, Any]:
    from huggingface_hub import DatasetCard

    try:
        return DatasetCard(text, ignore_metadata_errors=True).data.to_dict() if (text := dataset.card()) else {}
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise _bad_card(dataset) from error


def _configs(dataset: Dataset) -> dict[str, dict[str, Any]]:
    listed = _card(dataset).get("configs")
    configs = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    return {str(each.get("config_name", "default")): each for each in configs}


def _bad_card(dataset: Dataset) -> InputError:
    return InputError(f"{dataset.name}: its card's configs cannot be read. Name a folder or a glob after the name.")


def _config_name(dataset: Dataset, configs: dict[str, dict[str, Any]], wanted: str) -> str:
    names = list(configs) or ["default"]
    if wanted in names:
        return wanted
    defaults = [name for name in names if len(names) == 1 or name == "default" or configs[name].get("default")]
    if defaults and not wanted:
        return defaults[0]
    names.sort(key=lambda name: wanted.casefold() not in name.casefold())
    problem = f"no config {wanted!r:.60}" if wanted else "several configs, and no default"
    raise InputError(
        f"{dataset.name} has {problem} (found: {first_few(names, 12)}). Write #CONFIG or #CONFIG:SPLIT or #:SPLIT "
        f"after its name, as in hf://datasets/{dataset.name}#{names[0]}."
    )


def _declared_splits(dataset: Dataset, config: dict[str, Any], files: list[str]) -> Splits:
    def matching(patterns: Any) -> list[str]:
        patterns = patterns if isinstance(patterns, list) else [patterns]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise _bad_card(dataset)
        folder = str(config.get("data_dir") or "")
        globs = [posixpath.normpath(posixpath.join(folder, pattern)).split("/") for pattern in patterns]
        return [path for path in files if any(matches(path.split("/"), each) for each in globs)]

    declared = config.get("data_files")
    if isinstance(declared, list) and declared and all(isinstance(each, dict) for each in declared):
        return {str(each.get("split", "train")): matching(each.get("path")) for each in declared}
    if isinstance(declared, dict):
        return {str(split): matching(patterns) for split, patterns in declared.items()}
    return {"train": matching(declared)} if declared else _implied_splits(matching("**"))


def _implied_splits(files: list[str]) -> Splits:
    splits: Splits = {}
    for path in files:
        shard = SHARD.fullmatch(path)
        splits.setdefault(
            shard[1] if shard else purpose_of(posixpath.dirname(path)) or purpose_of(path) or "", []
        ).append(path)
    if (unnamed := splits.pop("", [])) or not splits:
        splits.setdefault("train", unnamed)
    return splits


def _split_name(dataset: Dataset, config: str, splits: Splits, wanted: str, purpose: Purpose) -> str:
    if wanted in splits:
        return wanted
    fitting = []
    if any(wanted in keywords for keywords in KEYWORDS.values()):
        fitting = [name for name in splits if name in KEYWORDS[purpose_of(wanted) or purpose]]
    elif not wanted:
        groups = ([name for name in splits if purpose_of(name) == each] for each in SERVED_BY[purpose])
        fitting = next(filter(None, groups), [])
        fitting = [name for name in fitting if name in KEYWORDS] or fitting
    if len(fitting) == 1:
        return fitting[0]
    problem = f"no split {wanted!r:.60}" if wanted else f"no single {purpose} split"
    raise InputError(
        f"{dataset.name} has {problem} (found: {first_few(list(splits), 12)}). "
        f"Name one, as in hf://datasets/{dataset.name}#{config}:{(fitting or list(splits))[0]}."
    )


def _warn_of_held_out(dataset: Dataset, files: list[str], purpose: Purpose) -> None:
    splits = _implied_splits(files)
    held_out = [path for name, paths in splits.items() if purpose_of(name) in ("validation", "test") for path in paths]
    if purpose == "train" and 0 < len(held_out) < len(files):
        log.warning(
            "%s/%s holds test or validation files (%s), and they will be trained on. End the path with #:train to "
            "leave them out.",
            *(dataset.name, dataset.pattern, first_few(held_out, 3)),
        )
