"""Release the winner, and score the very file that is shipped before its card is written."""

import logging
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from alambique.data.files.header import plain_name
from alambique.digests import write_record
from alambique.distill.answering import CHUNK_ROWS, answer_rows
from alambique.distill.contest import SCORING_SHARE, announce
from alambique.distill.job import Job
from alambique.distill.records import Verdict
from alambique.distill.verdict import Scored
from alambique.files import write_json
from alambique.models.resolve import resolve
from alambique.release.contents import ReleaseOptions
from alambique.release.extras import CONFIDENCE_FILE, CONFIDENCE_FORMAT, SCHEMA_FILE, VERDICT_FILE, VERDICT_FORMAT
from alambique.release.folder import release
from alambique.students.loading import STUDENTS
from alambique.students.protocol import Standing, Wishes
from alambique.task.frame import FRAME_FILE
from alambique.task.metrics import in_words
from alambique.task.split import Split

ROUNDING_LOSS = 0.01  # A file that scores this much under its own weights on the dev rows is made with more bits.
TRAINING_ROWS = USUAL_TEST_ROWS = 100

log = logging.getLogger(__name__)


class _LosesAccuracy(Exception):
    pass


def ship(
    job: Job, split: Split, winner: Standing, wishes: Wishes, version: str, judge: Callable[[Scored], Verdict]
) -> None:
    """Write the release. `judge` is called once, with the answers of the file that is kept."""
    assert job.state.rows
    student, task = STUDENTS[winner.candidate.student], job.state.rows.task
    seconds = SCORING_SHARE * 60 * wishes.minutes
    if job.state.rows.schema:
        write_json(job.student / SCHEMA_FILE, job.state.rows.schema)
    if (job.folder / FRAME_FILE).exists():
        shutil.copyfile(job.folder / FRAME_FILE, job.student / FRAME_FILE)
    model, exports, name = resolve(str(job.student)), student.exports(wishes), _name(job.folder)

    def score(folder: Path) -> None:
        file, opened = student.shipped(folder, task.longest)
        log.info(
            "Scoring %s.", file.name if opened else f"the weights of {file.name}, since llama-server is not on PATH"
        )
        with opened or student.open(model, wishes.device, task.longest) as predictor:
            dev = answer_rows(predictor, task, split.dev, seconds, "dev", winner.rows)
            rounded = task.grade(dev.texts[: winner.rows], dev.examples[: winner.rows]).mean
            if export != exports[-1] and rounded < (winner.score or 0.0) - ROUNDING_LOSS:
                raise _LosesAccuracy(f"{file.name} scores only {in_words(task.metric, rounded)} on the dev rows")
            sample = split.train[:: 1 + len(split.train) // TRAINING_ROWS]
            training = answer_rows(predictor, task, sample, 0, "training", fewest=1)
            left, row_seconds = 60 * wishes.minutes - job.seconds, dev.seconds / len(dev.examples)
            wanted = max(3 * seconds, USUAL_TEST_ROWS * row_seconds)
            test = answer_rows(predictor, task, split.test, min(wanted, left - CHUNK_ROWS * row_seconds), "test")
        _store(judge(Scored(file, opened is not None, dev, test, training)), job.student)

    for export in exports:
        announce("release", job.student, version=version, name=name, quant=export.quants, out=job.release)
        try:
            release(
                model,
                job.release,
                ReleaseOptions(version, (), export.quants, name, licence=wishes.licence, int8=export.int8),
                score=score,
            )
        except _LosesAccuracy as loss:
            log.info("%s, so it is made again with more bits.", loss)
        else:
            return


def _store(verdict: Verdict, run: Path) -> None:
    """Write the files that the release copies and its card explains. They hold no path and no row."""
    public = {key: value for key, value in asdict(verdict).items() if key not in ("advice", "candidates", "fields")}
    write_record(run / VERDICT_FILE, {"format": VERDICT_FORMAT} | public)
    if verdict.confidence:
        write_record(run / CONFIDENCE_FILE, {"format": CONFIDENCE_FORMAT} | asdict(verdict.confidence))
    else:
        (run / CONFIDENCE_FILE).unlink(missing_ok=True)


def _name(folder: Path) -> str:
    """Return a name for the released model from its folder's, in the characters that the Hub allows."""
    return re.sub(r"[^a-z0-9]+", "-", plain_name(folder.resolve().name)).strip("-")[:60].strip("-") or "student"
