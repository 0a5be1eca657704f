"""Run the stages of `distill` in order: rows, contest, release and verdict. The same call resumes at any of them."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from alambique.backends.answerers import API
from alambique.backends.remote import Api, is_url
from alambique.distill.contest import SCORING_SHARE, announce, entrants, hold_contest, request_for, sample_rows
from alambique.distill.declared import as_declared
from alambique.distill.earlier import Earlier
from alambique.distill.format_1 import set_old_work_aside
from alambique.distill.job import Job, open_job
from alambique.distill.preparing import prepare_rows
from alambique.distill.records import RowsRecord, Verdict
from alambique.distill.report import write_report
from alambique.distill.review import write_review
from alambique.distill.rows import FEWEST_ROWS, Rows
from alambique.distill.shipping import ship
from alambique.distill.verdict import Scored, judge
from alambique.errors import InputError
from alambique.evals.predictions import Prediction, write_predictions
from alambique.files import fingerprint, sha256_file
from alambique.models.lineage import licensed_folder, stated_licence
from alambique.models.progress import still
from alambique.pipeline.fields import forget_rows
from alambique.release.licences import MIT_HOLDERS, choose_licence
from alambique.release.versions import check_version
from alambique.students.protocol import Brief, Wishes
from alambique.task.description import describe_task
from alambique.task.files import read_own_examples
from alambique.task.spec import AnswerShape
from alambique.task.split import Split
from alambique.teacher.labelling import TeacherOptions

FIRST_VERSION = "0.1.0"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    data: list[str]
    examples: list[str]
    valid: list[str]
    columns: dict[str, str]
    task: str | None
    teacher: TeacherOptions | None
    wishes: Wishes
    accuracy: float | None
    version: str | None  # By default it is 0.1.0, or the minor version after the earlier job's.
    from_: Path | None = None
    declared: AnswerShape | None = None


def distill(options: Options, out: Path, started: float) -> dict[str, Any]:
    """Return what `distill --json` prints."""
    earlier = _open_earlier(options, options.from_, out) if options.from_ else None
    options = replace(options, version=options.version or (earlier.next_version if earlier else FIRST_VERSION))
    if earlier:
        accuracy = options.accuracy or earlier.result.get("accuracy")
        options = replace(options, data=[*earlier.fixes(), *options.data], accuracy=accuracy)
    check_version(str(options.version))
    specs = {"--data": options.data, "--examples": options.examples, "--valid": options.valid}
    with still("reading the rows"):
        rows = Rows.read(specs, options.columns or None, options.wishes.overrides, earlier)
        given = rows.fingerprints()
    rows = as_declared(rows, options.declared) if options.declared else rows
    _check_early(options, rows, out)
    with open_job(out, given | _flags(options), started) as job:
        if not job.state.result:
            record = _rows_stage(job, options, rows)
            del rows, earlier  # The job's own files now hold them.
            try:
                _finish(job, options, record)
            finally:
                forget_rows()
        return _with_paths(job)


def _open_earlier(options: Options, folder: Path, out: Path) -> Earlier:
    if folder.resolve() == out.resolve():
        raise InputError(f"--from and --out are both {out}, and a version is never changed. Choose another --out.")
    if options.task:
        raise InputError("--from keeps the earlier job's task. Leave out --task.")
    return Earlier.open(folder)


def _flags(options: Options) -> dict[str, Any]:
    """Return the flags that a job must keep. What may be secret is hashed."""
    teacher, wishes = options.teacher, options.wishes
    hashed = {
        "--set": wishes.overrides,
        "--teacher": teacher and teacher.spec,
        "--api-model": teacher and teacher.api_model,
        "--labels, --schema or --tools": options.declared and asdict(options.declared),
    }
    flags = {f"--{key}": getattr(wishes, key) for key in ("size", "minutes", "quant")}
    flags |= {f"--{key}": getattr(options, key) for key in ("version", "accuracy", "task")}
    flags |= {"--system": teacher and teacher.system, "--base": wishes.base and wishes.base.revision}
    flags |= {"--format": wishes.format}
    flags |= {"--max-requests": teacher and teacher.max_requests, "--write": teacher and teacher.write}
    return flags | {flag: fingerprint(value) for flag, value in hashed.items()}


def _check_early(options: Options, rows: Rows, out: Path) -> None:
    """Refuse now what would otherwise fail only after the teacher has been paid."""
    _ = options.wishes.contest
    limit = options.teacher and options.teacher.max_requests
    if limit and limit + len(rows.answered) + len(rows.earlier_train) < FEWEST_ROWS:
        raise InputError(f"--max-requests is {limit}, and a student needs at least {FEWEST_ROWS} answers. Raise it.")
    if not options.teacher:
        rows.check_enough()
        rows.check_answered()
    elif is_url(options.teacher.spec):
        # This refuses an address that holds a password, before it is printed.
        Api(options.teacher.spec, API, retries=0)
    base = options.wishes.base
    if options.wishes.licence or (base and base.hub_name not in MIT_HOLDERS):
        stated = options.wishes.overrides.get("release.license") or (stated_licence(base) if base else None)
        choose_licence(licensed_folder(base) if base else None, options.wishes.licence, stated)
    known = [*(rows.earlier_train or rows.answered)[:2000], *rows.valid[:2000]]
    task = describe_task(known) if len(known) >= 2 else None
    student = next(each for each in entrants(task, options.wishes) if options.wishes.format in (None, each.format))
    request_for(student.sample(options.wishes), out, out, options.wishes)[0].new_recipe()


def _rows_stage(job: Job, options: Options, rows: Rows) -> RowsRecord:
    found = job.state.rows
    changed = (
        [job.folder / name for name, was in found.digests.items() if _digest(job.folder / name) != was] if found else []
    )
    if found and not changed:
        return found
    for path in filter(Path.exists, changed):  # The change may be the user's own work.
        kept = path.replace(path.with_name(f"{path.stem}-changed-{sha256_file(path)[:8]}.jsonl"))
        log.warning("%s has changed, so it is written again. The changed file is now %s.", path, kept.name)
    if not found:
        set_old_work_aside(job.folder)
    teacher = options.teacher
    # `label` neither chooses nor writes rows, and takes a shape only as it was typed.
    if teacher and options.data and not (options.declared or teacher.max_requests or teacher.write):
        flags = {"data": options.data, "examples": options.examples, "column": options.columns}
        announce("label", teacher.spec, **flags, system=teacher.system, api_model=teacher.api_model, out=job.labelled)
    found, wishes = prepare_rows(job, rows, teacher, options.task, options.declared, options.wishes), options.wishes
    if rows.earlier:
        test, seconds = read_own_examples(job.test), 2 * SCORING_SHARE * 60 * wishes.minutes
        found = replace(found, previous=rows.earlier.answers_to(found.task, test, wishes.device, seconds))
    job.state.rows = found
    job.save()
    return job.state.rows


def _digest(path: Path) -> str | None:
    return sha256_file(path) if path.is_file() else None


def _finish(job: Job, options: Options, rows: RowsRecord) -> None:
    state, wishes = job.state, options.wishes
    if not (state.standings or state.running):
        sample_rows(job, wishes.minutes)
    train, dev, test, unanswered = map(read_own_examples, (job.trained_on, job.dev, job.test, job.unanswered))
    if not (job.review.exists() or state.standings):  # It may hold the user's fixes by now.
        write_review(job.review, train, rows.task.kind in ("label", "labels"), wishes.minutes)
    winner = hold_contest(
        job, Brief(rows.task, wishes, train, unanswered, job.candidates, len(dev), job.trained_on), dev
    )

    def conclude(scored: Scored) -> Verdict:
        state.verdict = judge(scored, rows, winner, state.standings, wishes, options.accuracy)
        if previous := (rows.previous or [])[: len(scored.test.examples)]:
            both = scored.test.examples[: len(previous)]
            ours, theirs = (rows.task.grade(got, both) for got in (scored.test.texts[: len(both)], previous))
            against = ours.against(theirs) | {"score": theirs.mean, "n": len(both)}
            state.verdict = replace(state.verdict, against_previous=against)
        found = zip(
            scored.test.examples, scored.test.texts, scored.test.grades.right, scored.test.confidences, strict=True
        )
        made = [
            Prediction(row.prompt.text, row.answer or "", got or "", bool(right > 0.999), float(sure), {})
            for row, got, right, sure in found
        ]
        write_predictions(job.predictions, {"test": made})
        curve = next((each.curve for each in state.standings if each.curve), [])
        write_report(job.report, job.folder.resolve().name, state.verdict, scored.test, curve)
        job.save()
        return state.verdict

    if not (state.verdict and job.release.is_dir()):
        ship(job, Split(train, dev, test), winner, wishes, str(options.version), conclude)
    assert state.verdict
    state.result = asdict(state.verdict) | {"kind": rows.task.kind, "rows": rows.counts, "labelling": rows.labelling}
    state.result |= {"recipe": winner.candidate.recipe, "seconds": round(job.seconds, 1), "report": job.report.name}


def _with_paths(job: Job) -> dict[str, Any]:
    """Return the result with its paths, which are not stored, since a job's folder may move."""
    result = dict(job.state.result or {})
    result["student"] = result["student"] | {"file": str(job.release / Path(result["student"]["file"]).name)}
    paths = {"out": job.folder, "run": job.student, "release": job.release, "predictions": job.predictions}
    result["review"] = str(job.review) if job.review.exists() else None
    return (
        result | {key: str(path) for key, path in paths.items()} | {"report": result.get("report") and str(job.report)}
    )
