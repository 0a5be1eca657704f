"""The files of a recipe's sources."""

from alambique.config.filters import parse_filter
from alambique.config.schema import Recipe
from alambique.data.corpus import Corpus
from alambique.data.finding import DataFile, find_files
from alambique.data.readers import Reading
from alambique.errors import InputError

GIVEN_VALID = "valid"


def corpora(recipe: Recipe) -> tuple[list[Corpus], list[Corpus]]:
    """For training and for validation. No file that the run is measured on is trained on."""
    data = recipe.data
    validation = [Corpus(s.name, find_files(s.valid), Reading(s.field or data.field)) for s in data.sources if s.valid]
    if data.valid:
        if any(corpus.name == GIVEN_VALID for corpus in validation):
            raise InputError(f"data.valid is reported as {GIVEN_VALID}, and so is a source. Rename the source.")
        validation.append(Corpus(GIVEN_VALID, find_files(data.valid), Reading(data.field)))
    reserved = {file.path.resolve() for corpus in validation for file in corpus.files}
    measured = [*(data.watch or ()), *(gate.data for gate in recipe.gates or ())]
    reserved |= {file.path.resolve() for spec in measured for file in find_files(spec)}
    training = []
    for source in data.sources:
        found: dict[object, DataFile] = {}
        for file in (file for spec in source.path for file in find_files(spec)):
            if file.path.resolve() not in reserved:
                found.setdefault(file.path.resolve(), file)
        if not found:
            raise InputError(f"source {source.name}: its files are all validation files. Validate on other text.")
        where = parse_filter(source.where) if source.where else None
        reading = Reading(source.field or data.field, where, data.min_chars)
        training.append(Corpus(source.name, list(found.values()), reading))
    return training, validation
