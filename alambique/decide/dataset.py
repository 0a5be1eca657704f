"""Read, check and split a run's decisions into training and validation, without torch."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from alambique.data.rows.corpus import Corpus
from alambique.data.rows.precedence import standing
from alambique.decide.fields import Row
from alambique.decide.model import lay_out
from alambique.decide.portable import Head, Layout, TooLong
from alambique.decide.rows import (
    check_answered,
    joined,
    labels_of,
    read_corpus,
    read_decisions,
    with_options,
)
from alambique.errors import InputError
from alambique.formatting import counted
from alambique.runs.folder import RunFolder
from alambique.task.split import Drawing

VALID_FILE = "decisions.jsonl"  # in a run's inputs
FEWEST_TO_SPLIT = 100
VALID_SHARE = 0.1
KEPT_OF_A_LABEL = 3
FEWEST_TO_DOMINATE = 10

log = logging.getLogger(__name__)

Sets = dict[str, list[Row]]


@dataclass(frozen=True)
class Dataset:
    training: Sets
    valid: Sets
    held_out: bool  # or else there were too few rows, and `valid` is made of training rows
    head: Head


def prepare(
    training: Sequence[Corpus],
    validation: Sequence[Corpus],
    layouts: Mapping[str, Layout],
    valid_tokens: int,
    longer: str,
    one_answer: bool = False,
    stored: Sequence[Row] | None = None,
) -> Dataset:
    """Return a run's rows. `layouts` has the model's first and then any teacher's, by what to call them.

    `longer` is the advice for rows that are too long. `one_answer` is the recipe key of that name. A run that is
    resumed gives the validation rows that it `stored`, so that none is drawn again.
    """
    layout = next(iter(layouts.values()))
    sets: Sets = {}
    for corpus in training:
        spelled = sorted({option for rows in sets.values() for option in rows[0].options})
        sets[corpus.name] = _read(corpus, (), layouts, longer, spelled)
    offered = {row.options for rows in sets.values() for row in rows}
    one_set = {frozenset(options) for options in offered}
    options = min(offered) if len(one_set) == 1 else ()
    digest, valid = partial(_digest, same_options=bool(options)), {}
    if one_answer:
        claims = [(digest(row), row.precedence, frozenset(row.right)) for rows in sets.values() for row in rows]
        stands = iter(standing(claims))
        sets = {name: [row for row in rows if next(stands)] for name, rows in sets.items()}
        if emptied := next((name for name, rows in sets.items() if not rows), None):
            raise InputError(f"source {emptied}: later sources replace all its answers. Leave it out.")
    for corpus in validation:
        known = sets[corpus.name][0].options if corpus.name in sets else options
        valid[corpus.name] = _read(corpus, known, layouts, longer)
    reserved = {digest(row) for rows in valid.values() for row in rows}
    valid = {name: first_rows(sorted(rows, key=digest), layout, valid_tokens) for name, rows in valid.items()}
    covered = bool(valid.keys() - sets.keys())  # by data.valid, which stands for every source
    for name, rows in sets.items():
        if covered or name in valid:
            continue
        distinct = [row for _, row in sorted({digest(row): row for row in rows}.items())]
        if stored is None:
            spared = _spare(distinct, KEPT_OF_A_LABEL if options else 0, layout, valid_tokens)
        else:
            before = set(map(digest, stored))
            spared = [row for row in distinct if digest(row) in before]
        if spared:
            valid[name] = spared
            reserved |= set(map(digest, spared))
    for name, rows in list(sets.items()):
        sets[name] = [row for row in rows if digest(row) not in reserved]
        if not sets[name]:
            raise InputError(f"source {name}: all its rows are validation rows too. Validate on others.")
        _describe(name, sets[name], len(rows) - len(sets[name]), layout)
    if held_out := bool(valid):
        log.info("Validation: %s.", counted(sum(map(len, valid.values())), "decision"))
    else:
        valid = {name: first_rows(sorted(rows, key=digest), layout, valid_tokens) for name, rows in sets.items()}
        log.warning(
            "Too few rows to spare any, so validation uses the training rows: its figures flatter the model, and "
            "the confidence is not calibrated. Give --valid PATH if you can."
        )
    questions = {row.question for rows in sets.values() for row in rows if row.state}
    head = replace(layout.head, options=options, question=min(questions) if len(questions) == 1 else "")
    return Dataset(sets, valid, held_out, head)


def _read(
    corpus: Corpus, known: Sequence[str], layouts: Mapping[str, Layout], longer: str, spelled: Sequence[str] = ()
) -> list[Row]:
    """Return the rows that fit. They are offered the `known` labels too, and take the spellings in `spelled`."""
    rows = read_corpus(corpus, spelled or known)
    check_answered(rows)
    fitting, refused = [], []
    for row in with_options(rows, joined(labels_of(rows), known)):
        for reader, layout in layouts.items():
            try:
                lay_out(layout, row)
            except TooLong as error:
                refused.append(f"{row.place}: {str(error).replace('the model', reader)}")
                break
        else:
            fitting.append(row)
    if len(refused) >= len(fitting):
        raise InputError(
            f"{refused[0]}. Of {counted(len(rows), 'row')}, {len(refused):,} would be left out, since none is ever "
            f"cut. {longer}"
        )
    if refused:
        log.warning("Left out, as too long: %s. The first is %s.", counted(len(refused), "row"), refused[0])
    return fitting


def _digest(row: Row, same_options: bool) -> bytes:
    """Hash what is asked, so that a row and its copies fall on the same side, whatever their labels."""
    asked = [row.state, row.question, [] if same_options else sorted(row.options)]
    return hashlib.sha256(json.dumps(asked).encode()).digest()


def _spare(rows: list[Row], kept: int, layout: Layout, tokens: int) -> list[Row]:
    """Return the first few rows with their near-copies, as long as training keeps `kept` of each answer."""
    if len(rows) < FEWEST_TO_SPLIT:
        return []
    left, sparable = Counter(row.right[0] for row in rows), []
    for at, row in enumerate(rows):
        left[row.right[0]] -= 1
        sparable += [at] * (left[row.right[0]] >= kept)
    drawing, count = Drawing([row.state or row.question for row in rows]), int(VALID_SHARE * len(rows))
    members, may_go, spared = defaultdict(list), set(sparable), list[int]()
    for at, group in enumerate(drawing.groups):
        members[group].append(at)
    for at in drawing.draw(sparable, count):
        if len(spared) < count and tokens > 0 and may_go.issuperset(copies := members[drawing.groups[at]]):
            spared += copies
            tokens -= sum(own_tokens(layout, rows[copy]) for copy in copies)
    return [rows[at] for at in sorted(spared)]


def first_rows(rows: list[Row], layout: Layout, tokens: int) -> list[Row]:
    for count, row in enumerate(rows, 1):
        tokens -= own_tokens(layout, row)
        if tokens <= 0:
            return rows[:count]
    return rows


def own_tokens(layout: Layout, row: Row) -> int:
    """Count the tokens of the passes that hold the row's state. Options read apart are shared with other rows."""
    return sum(len(each.ids) for each in lay_out(layout, row) if each.ids[0] != layout.head.marker)


def _describe(name: str, rows: list[Row], spared: int, layout: Layout) -> None:
    fewest, most = (pick(len(row.options) for row in rows) for pick in (min, max))
    offered = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    left_out = f"; left out: {spared:,} held out for validation" if spared else ""
    log.info("Source %s: %s among %s options%s.", name, counted(len(rows), "decision"), offered, left_out)
    spellings: dict[tuple[int, ...], str] = {}
    for option in rows[0].options:
        if (twin := spellings.setdefault(layout.option(option).ids, option)) != option:
            log.warning(
                "Source %s: the model cannot tell %.60r from %.60r. Spell them alike, or apart.", name, twin, option
            )
            break
    if (
        len(rows) >= FEWEST_TO_DOMINATE
        and len({row.right[0] for row in rows}) > 0.9 * len(rows)
        and fewest >= 0.9 * len(rows)
    ):
        log.warning(
            "Source %s: almost every row has a label of its own. If those are replies and not classes, name another "
            "column with --column label=NAME.",
            name,
        )
    answer, count = Counter(row.right[0] for row in rows).most_common(1)[0]
    chance = sum(1 / len(row.options) for row in rows) / len(rows)
    if len(rows) >= FEWEST_TO_DOMINATE and count / len(rows) > (1 + chance) / 2:
        log.warning(
            "Source %s: the answer %.60r dominates, in %.0f%% of rows, so the model may learn to give it always. "
            "Add rows with other answers.",
            *(name, answer, 100 * count / len(rows)),
        )


def held_out_rows(run: RunFolder) -> list[Row]:
    return read_decisions(str(run.inputs / VALID_FILE), join_labels=False) if run.summary().get("held_out") else []


def trained_states(run: RunFolder, corpus: Corpus) -> Iterator[str]:
    """Return the texts of a source's rows that were not held out for validation, for the leak check."""
    held_out = {row.state or row.question for row in held_out_rows(run)}
    texts = (row.state or row.question for row in read_corpus(corpus))
    return (text for text in texts if text not in held_out)
