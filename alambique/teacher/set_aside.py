"""Say which rows were set aside and why, and whether they seem to be the rows of one label."""

import logging
from collections import Counter
from collections.abc import Sequence

from alambique.formatting import counted, first_few
from alambique.task.example import Example
from alambique.teacher.prompt import Reading
from alambique.teacher.shots import input_of

FEWEST_LOST = 3
LOST_SHARE = 0.3  # A label is named if it lost this share of its rows, and three times the share that the others did.
COMPARED_ROWS = 5000

log = logging.getLogger(__name__)


def report_set_aside(
    lost: Sequence[tuple[Example, Reading]],
    answered: Sequence[Example],
    shown: Sequence[Example],
    labels: Sequence[str],
) -> list[str]:
    """Log each cause with an instance of it, and return the labels whose rows seem to be the ones lost."""
    for fault, count in Counter(reading.fault for _, reading in lost).most_common():
        said = Counter(each.reply.refusal or each.reply.text for _, each in lost if each.fault == fault)
        instance = next((f", such as {text!r:.300}" for text, _ in said.most_common(1) if text.strip()), "")
        log.warning("Set aside %s: %s%s.", counted(count, "row"), fault, instance)
    if failed := sum(reading.reply.failed for _, reading in lost):
        log.warning("The same command asks again about the %s that the server failed on.", counted(failed, "row"))
    if not labels or len(lost) < FEWEST_LOST:
        return []
    if thinned := _thinned_labels([row for row, _ in lost], answered, shown):
        named = first_few([f"{label!r:.60}" for label in thinned])
        log.warning(
            "The rows that were set aside look like those of %s, which a student will then learn poorly.", named
        )
    present = {row.answer for row in answered}
    if absent := [label for label in labels if label not in present and label not in thinned]:
        named = first_few([f"{label!r:.60}" for label in absent])
        log.warning("No row was answered %s. Its rows may be among those set aside.", named)
    return [*thinned, *absent]


def _thinned_labels(lost: Sequence[Example], answered: Sequence[Example], shown: Sequence[Example]) -> list[str]:
    """Guess each lost row's label from the nearest centroid, which a label that has few rows left still gets."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import LabelBinarizer, normalize

    known = [*shown[:COMPARED_ROWS], *answered[:: len(answered) // COMPARED_ROWS + 1]]
    if len({row.answer for row in known}) < 2:
        return []
    sample = lost[:: len(lost) // COMPARED_ROWS + 1]
    texts = [input_of(row.prompt)[:2000] for row in (*known, *sample)]
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True).fit_transform(texts)
    names = sorted({row.answer or "" for row in known})
    members = LabelBinarizer(sparse_output=True).fit(range(len(names) + 1))  # Two classes would share one column.
    places = {name: place for place, name in enumerate(names)}
    centroids = normalize(members.transform([places[row.answer or ""] for row in known]).T @ vectors[: len(known)])
    nearest = (vectors[len(known) :] @ centroids[:-1].T).toarray().argmax(1)
    kept, thinned = Counter(row.answer for row in answered), []
    for place, sampled in Counter(nearest.tolist()).most_common():
        count, left = sampled * len(lost) / len(sample), kept[names[place]]
        elsewhere = (len(lost) - count) / max(len(lost) + len(answered) - count - left, 1)
        if count >= FEWEST_LOST and count / (count + left) >= max(LOST_SHARE, 3 * elsewhere):
            thinned.append(names[place])
    return thinned
