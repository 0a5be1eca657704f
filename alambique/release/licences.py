"""Choose the licence that a release carries. A base's terms pass on unchanged, and nothing is assumed to be Apache."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from alambique.errors import InputError
from alambique.models.lineage import card_metadata
from alambique.release.licence_texts import APACHE, MIT, OTHER, recognise, standard_text, wording

logger = logging.getLogger(__name__)

# These are tried in order, because where code and weights have a licence each, the plain LICENSE is the code's.
# A built-in recipe's base declares MIT and ships no text. This is the copyright line of fairseq, which published it.
MIT_HOLDERS = {"FacebookAI/xlm-roberta-base": b"Facebook, Inc. and its affiliates."}
LICENCE_NAMES = (r"model[-_]licen[cs]e|licen[cs]e[-_](model|weights)", r"licen[cs]e", r"copying", r"licen[cs]e[-_]\w+")


@dataclass(frozen=True)
class Licence:
    id: str  # This is the Hub's identifier, or "other".
    text: bytes
    notice: bytes | None


def choose_licence(base: Path | None, supplied: Path | None, stated: str | None = None) -> Licence:
    """Return the licence of weights that derive from the folder `base`, or from nothing if it is None.

    `supplied` is the user's --license file, and `stated` is the recipe's `release.license`.
    """
    given = None if supplied is None else _read_supplied(supplied)
    declared, own = (_declared(base), _own_text(base, given)) if base else (None, None)
    notice = (b"\n".join(_texts(base, "notice")) or None) if base else None
    if own is None and declared == APACHE:
        own = standard_text(APACHE)
    if (
        own is None
        and base
        and declared == MIT
        and (holder := MIT_HOLDERS.get(str(card_metadata(base).get("base_model"))))
    ):
        own = (standard_text(MIT) or b"").replace(b"the authors of this model", holder)
    if own is not None:
        name = _name_own(own, declared, stated)
        if given is not None and given != own:
            if name == OTHER or recognise(given) != name:
                raise InputError(f"{supplied} would replace the base model's own licence ({name}). Drop --license.")
            logger.warning("The release carries the base model's own %s text, not %s.", name, supplied)
        return Licence(name, own, notice)

    _check_not_relabelled(declared, stated)
    # A base's MIT licence needs its own copyright line, so only the user's own choice gets a standard text.
    text = given or standard_text(APACHE if base is None and stated is None else None if declared else stated)
    if text is None and stated and not declared:
        raise InputError(f"release.license is {stated!r}. Pass that licence's text with --license FILE.")
    if text is None:
        problem = f"declares the licence {declared!r} but ships no text" if declared else "states no licence"
        raise InputError(
            f"The base model {problem}. Pass its terms with --license FILE; for a model trained here, name its run."
        )
    name, wanted = recognise(text), stated or declared
    if wanted is not None and name not in (wanted, OTHER):
        source = "release.license is" if stated else "the base model declares"
        raise InputError(f"{supplied} is {name}, but {source} {wanted!r}. Pass that licence's text.")
    return Licence(wanted or name, text, notice)


def _check_not_relabelled(inherited: str | None, stated: str | None) -> None:
    if stated and inherited not in (None, OTHER, stated):
        raise InputError(
            f"release.license is {stated!r}, but the base model's licence is {inherited}, which passes on to this "
            "model. Remove release.license."
        )


def _read_supplied(path: Path) -> bytes:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. --license takes a file that holds the licence's text.") from error
    if not text.strip():
        raise InputError(f"{path} is empty. --license takes a file that holds the licence's text.")
    return text


def _declared(base: Path) -> str | None:
    declared = card_metadata(base).get("license") or ""
    if isinstance(declared, list) and len(declared) == 1:
        declared = declared[0]
    name = str(declared).strip().lower()
    if name in ("", "unknown"):
        return None
    return name if re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name) else OTHER


def _texts(base: Path, stem: str) -> list[bytes]:
    """Return the distinct, non-empty contents of the files with such a name."""
    name = re.compile(rf"({stem})(\.md|\.txt|\.rst)?", re.IGNORECASE)
    texts = [file.read_bytes() for file in sorted(base.glob("*")) if name.fullmatch(file.name) and file.is_file()]
    return [text for text in dict.fromkeys(texts) if text.strip()]


def _own_text(base: Path, given: bytes | None) -> bytes | None:
    for stem in LICENCE_NAMES:
        texts = _texts(base, stem)
        if given in texts:
            return given
        if len({wording(text) for text in texts}) > 1:
            raise InputError(f"{base} has several licence files. Name the one for the weights with --license FILE.")
        if texts:
            return texts[0]
    return None


def _name_own(text: bytes, declared: str | None, stated: str | None) -> str:
    """Return the label for a base's own file. Where card and file disagree, neither one's label can be trusted."""
    found = recognise(text)
    if stated:
        _check_not_relabelled(declared if found == OTHER else found, stated)
        if found == OTHER and standard_text(stated):
            logger.warning("The base model's licence file is not the standard %s text. Check its terms.", stated)
        return stated
    if declared is None or declared == found:
        return found
    if found == OTHER and declared != APACHE:
        return declared
    logger.warning("The base model declares %s, but its licence file differs: labelling it %r.", declared, OTHER)
    return OTHER
