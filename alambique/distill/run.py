"""Run the stages of `distill` in order. Each is a call of the API, and is announced as the command that does it."""

import json
import logging
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from alambique.api.distilling import shrink
from alambique.api.releasing import release
from alambique.api.training import make_request, train
from alambique.backends.answerers import API
from alambique.backends.remote import Api, is_url
from alambique.data.files.header import plain_name
from alambique.digests import write_record
from alambique.distill import verdict
from alambique.distill.job import Job, open_job
from alambique.distill.rows import (
    Division,
    Rows,
    divide,
    divide_with_teacher,
    with_own_answers,
    with_spread_labels,
    write_rows,
)
from alambique.errors import InputError
from alambique.files import fingerprint, sha256_file, write_json
from alambique.formatting import counted
from alambique.models.resolve import ModelRef, resolve
from alambique.release.versions import check_version
from alambique.runs.folder import RunFolder
from alambique.runs.launch import COMMAND_STARTED
from alambique.students.choosing import Student, choose_student, is_encoder, parameters_of, settings_for
from alambique.task.example import Example, read_examples
from alambique.task.spec import AnswerShape
from alambique.teacher.labelling import TeacherOptions, open_labeller
from alambique.teacher.prompt import shape_of

FEWEST_TO_SELF_TRAIN = 50
FIRST_STUDENT_SHARE = 0.25
# These seconds, and this share of the minutes, are kept for scoring and releasing the student.
CLOSING_SECONDS = {"fresh": 20, "decision": 30, "pretrained": 75}
CLOSING_SHARE = 0.02
FEWEST_MINUTES = 0.2

Facts = dict[str, Any]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DistillOptions:
    data: list[str]
    examples: list[str]
    valid: list[str]
    teacher: str | None
    base: str | None
    size: int | None
    minutes: float
    system: str | None
    api_model: str | None
    quant: str | None
    version: str
    columns: dict[str, str]
    device: str
    overrides: dict[str, Any]


def run_stages(options: DistillOptions, out: Path, started: float) -> Facts:
    base = resolve(options.base).check_model() if options.base else None
    specs = {"--data": options.data, "--examples": options.examples, "--valid": options.valid}
    rows = Rows.read(specs, options.columns or None)
    _check_early(options, rows, base)
    settings = rows.fingerprints() | {"--set": fingerprint(options.overrides)}
    settings |= {"--teacher": fingerprint(options.teacher), "--api-model": fingerprint(options.api_model)}
    settings |= {f"--{key}": getattr(options, key) for key in ("system", "size", "minutes", "quant", "version")}
    with open_job(out, settings | {"--base": base and base.revision}, started) as job:
        return _Stages(options, job, rows, base).run()


def _check_early(options: DistillOptions, rows: Rows, base: ModelRef | None) -> None:
    """Refuse now what would otherwise fail only after the teacher has been paid."""
    from alambique.release.gguf.quants import NEARLY_EXACT, Quant, check_quantizer

    check_version(options.version)
    if options.quant not in (None, *get_args(Quant)):
        raise InputError(f"unknown --quant {options.quant!r:.40}. Choose from {', '.join(get_args(Quant))}.")
    if options.quant not in (None, *NEARLY_EXACT, "q4_0"):
        check_quantizer()
    if base and base.is_adapter and not options.size:
        raise InputError(f"--base {base.name} is an adapter. Give --size, or merge it: release --format transformers.")
    if options.teacher and is_url(options.teacher):
        Api(options.teacher, API, retries=0)  # This refuses an address that holds a password, before it is printed.
    if not options.teacher:
        divide(rows)
    if len(known := [*rows.own, *rows.valid]) >= 2 or not (base and is_encoder(base)):
        student = choose_student(known or rows.data, shape_of(known), base, options.size)
        if student.decides and options.quant:
            raise InputError("--quant is a type of GGUF, and a student that picks labels ships as ONNX. Leave it out.")
        settings = settings_for(student, rows.data, None, None if base else options.size, options.minutes)
        make_request(student.recipe, None, settings | options.overrides).new_recipe()


class _Stages:
    def __init__(self, options: DistillOptions, job: Job, rows: Rows, base: ModelRef | None) -> None:
        self._options, self._job, self._rows, self._base = options, job, rows, base

    def run(self) -> Facts:
        options, job = self._options, self._job
        found = job.recall("rows")
        # These two decide the kind of student, and may be corrected until training has begun.
        wanted = [self._base and self._base.revision, options.size]
        if not found or found["files"] != self._digests() or found["wanted"] != wanted:
            self._keep_changed_files(found["files"] if found else [])
            found = job.remember("rows", self._prepare_rows() | {"files": self._digests(), "wanted": wanted})
        student = Student(**found["student"])
        train_rows, test_rows = (read_examples(str(path)) for path in (job.train, job.test))
        # A first decision model is trained further. A first generator's tokenizer has seen too few rows for that.
        goes_on = found["self_trained"] and student.decides
        base = resolve(str(job.folder / "first")) if goes_on else self._cut(self._base)
        summary = self._train("train", student, job.train, train_rows, base, job.student, share=1)
        scored = job.recall("scores") or job.remember("scores", self._score(student, train_rows, test_rows, found))
        released = self._release(student)
        teacher = found["teacher"] and {key: value for key, value in found["teacher"].items() if key != "scores"}
        result = scored | {key: found[key] for key in ("kind", "scored_on", "rows", "labelling")}
        result |= {"teacher": teacher, "student": scored["student"] | released, "recipe": student.recipe}
        result |= {"out": str(job.folder), "run": str(job.student), "release": str(job.release)}
        result |= {"predictions": str(job.predictions), "seconds": job.recall("release")["seconds"]}
        by_clock = summary["steps"] < job.recall("train")["overrides"].get("budget.steps", math.inf)
        return result | {"advice": verdict.advice(result, options.minutes, by_clock, bool(base) or student.decides)}

    def _digests(self) -> list[str | None]:
        return [sha256_file(path) if path.is_file() else None for path in (self._job.train, self._job.test)]

    def _keep_changed_files(self, written: list[str | None]) -> None:
        """Set aside a file of rows that is about to be written again. The change may be the user's own work."""
        for path, before, now in zip((self._job.train, self._job.test), written, self._digests(), strict=False):
            if now and now != before:
                kept = path.replace(path.with_name(f"{path.stem}-changed-{now[:8]}.jsonl"))
                log.warning("%s has changed, so it is written again. The changed file is now %s.", path, kept.name)

    def _prepare_rows(self) -> Facts:
        """Write the training and test rows, having a teacher or a first student answer those that need it."""
        options, job, rows = self._options, self._job, self._rows
        teacher = labelling = None
        if options.teacher:
            teaching_options = TeacherOptions(options.teacher, options.system, options.api_model, options.device)
            flags = {key: getattr(options, key) for key in ("data", "examples", "system", "api_model", "columns")}
            self._announce("label", options.teacher, **flags, out=job.labelled)
            with job.off_the_clock(), open_labeller(teaching_options, rows.examples or rows.own, job.labelled) as asked:
                division, labelling = divide_with_teacher(rows, asked, job.labelled)
                teacher = verdict.score_teacher(asked, division.test, division.shape, division.own_labels)
        else:
            division = divide(rows)
        student = choose_student(division.train, division.shape, self._base, options.size)
        write_rows(job.test, division.test, student.decides)
        if self_trained := not options.teacher and len(rows.unanswered) >= FEWEST_TO_SELF_TRAIN:
            division = self._self_train(student, division)
        elif not options.teacher and rows.unanswered:
            log.warning(
                "Left out %s with no answer. --teacher would answer them.", counted(len(rows.unanswered), "row")
            )
        write_rows(job.train, division.train, student.decides)
        counts = {"train": len(division.train), "test": len(division.test)}
        kind = {"label": "labels", "json": "JSON", "text": "free text"}[division.shape.kind]
        log.info(
            "The answers are %s. %s", kind, "Training takes {train:,} rows, and {test:,} test it.".format(**counts)
        )
        return {
            "kind": division.shape.kind,
            "student": {"recipe": student.recipe, "decides": student.decides},
            "scored_on": "labels" if division.own_labels else "agreement",
            "rows": counts,
            "teacher": teacher,
            "labelling": labelling,
            "self_trained": self_trained,
        }

    def _self_train(self, student: Student, division: Division) -> Division:
        job, unanswered = self._job, counted(len(self._rows.unanswered), "row")
        log.info(
            "There is no teacher, so a first student learns your answers and then answers the other %s.", unanswered
        )
        own, first = job.folder / "own.jsonl", job.folder / "first"
        write_rows(own, division.train, student.decides)
        self._train("first", student, own, division.train, self._cut(self._base), first, FIRST_STUDENT_SHARE)
        if student.decides:
            log.info("\nLabelling %s by their neighbours.", unanswered)
            with job.off_the_clock():
                return with_spread_labels(division, self._rows, resolve(str(first)), self._options.device)
        self._announce("label", first, data=self._options.data, columns=self._options.columns, out=job.labelled)
        options = TeacherOptions(str(first), device=self._options.device)
        with job.off_the_clock(), open_labeller(options, division.train, job.labelled) as teaching:
            return with_own_answers(division, self._rows, teaching, job.labelled)

    def _cut(self, base: ModelRef | None) -> ModelRef | None:
        """Return the base within --size. Its vocabulary is cut first, if that would take much of the room."""
        from alambique.vocab.adapt import VocabOptions, adapt

        job, size, device = self._job, self._options.size, self._options.device
        if not (base and size) or (parameters_of(base) <= size and not base.is_adapter):
            return base
        data = next(path for path in (job.folder / "own.jsonl", job.train) if path.exists())
        job.remember("begun", True)
        tokens = max(1024, int(0.3 * size / min(base.config["hidden_size"], (size / 100) ** 0.5)))
        if tokens < base.config["vocab_size"] and not base.is_adapter:
            self._announce("vocab", base.spec, data=data, vocab_size=tokens, out=(smaller := job.folder / "vocab"))
            if not smaller.exists():
                adapt(base, [str(data)], smaller, VocabOptions(vocab_size=tokens))
            base = resolve(str(smaller))
        if parameters_of(base) <= size and not base.is_adapter:
            return base
        self._announce("shrink", base.spec, data=data, size=size, out=(shrunk := job.folder / "shrunk"))
        if not shrunk.exists():
            shrink(base.spec, data=data, out=shrunk, size=size, device=device)
        return resolve(str(shrunk))

    def _train(
        self,
        stage: str,
        student: Student,
        data: Path,
        rows: list[Example],
        base: ModelRef | None,
        out: Path,
        share: float,
    ) -> Facts:
        """Train for a `share` of the time that is left. The budget is stored, since a resumed run must keep it."""
        options, job = self._options, self._job
        if not ((keywords := job.recall(stage)) and RunFolder(out).started()):
            kind = "decision" if student.decides else "pretrained" if base else "fresh"
            total = 60 * options.minutes
            left = total - job.seconds - min(CLOSING_SECONDS[kind] + CLOSING_SHARE * total, total / 2)
            if left < 60 * FEWEST_MINUTES:
                log.warning("The minutes are nearly spent, so this job will overrun them. Give more next time.")
            settings = settings_for(student, rows, base, options.size, options.minutes)
            settings |= {"train.quantize": "q4_0"} if options.quant == "q4_0" and not student.decides else {}
            minutes = round(max(share * left / 60, FEWEST_MINUTES), 2)
            keywords = job.remember(stage, {"minutes": minutes, "overrides": settings | options.overrides})
        paths: Facts = {"data": data, "valid": job.test, "base": base and base.spec, "out": out}
        device = None if options.device == "auto" else options.device
        self._announce("train", student.recipe, **paths, **keywords)
        clock = COMMAND_STARTED.set(None)  # The run has a clock of its own.
        try:
            return train(student.recipe, **paths, **keywords, device=device).summary
        finally:
            COMMAND_STARTED.reset(clock)
            if RunFolder(out).started():
                job.remember("begun", True)

    def _score(self, student: Student, train_rows: list[Example], test_rows: list[Example], found: Facts) -> Facts:
        job, rows = self._job, [*train_rows, *test_rows]
        # A generator's rows no longer say that their answers came from a column of labels.
        shape = AnswerShape.of([row.answer or "" for row in rows], True) if found["kind"] == "label" else shape_of(rows)
        task = {"decisions" if student.decides else "answers": job.test}
        self._announce("eval", job.student, **task, predictions=job.predictions)
        arguments = test_rows, train_rows, shape, found["teacher"], job.predictions, self._options.device
        scored = verdict.score_student(job.student, *arguments)
        # The release copies these two files, and its card explains them.
        if shape.schema:
            write_json(job.student / "schema.json", shape.schema)
        if scored["confidence"]:
            write_record(job.student / "confidence.json", {"format": 1} | scored["confidence"])
        return scored

    def _release(self, student: Student) -> Facts:
        options, job = self._options, self._job
        quant: Facts = {"quant": options.quant} if options.quant and not student.decides else {}
        keywords: Facts = {"version": options.version, "name": _name(job.folder), **quant, "out": job.release}
        self._announce("release", job.student, **keywords)
        if not (job.release.is_dir() and any(job.release.iterdir())):
            release(job.student, **keywords)
        if not job.recall("release"):
            job.remember("release", {"seconds": round(job.seconds, 1)})
        files = [file for pattern in ("*.gguf", "*.onnx", "*.safetensors") for file in job.release.glob(pattern)]
        return {"file": str(files[0]), "bytes": files[0].stat().st_size}

    def _announce(self, command: str, argument: object, **keywords: Any) -> None:
        words = [command, str(argument)]
        for name, value in keywords.items():
            flag = "--" + {"overrides": "set", "columns": "column"}.get(name, name).replace("_", "-")
            if isinstance(value, Mapping):
                value = [f"{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in value.items()]
            for each in value if isinstance(value, list) else [] if value is None else [value]:
                words += [flag, str(each)]
        words += (
            []
            if self._options.device == "auto" or command in ("release", "vocab")
            else ["--device", self._options.device]
        )
        log.info("\n$ alambique %s", shlex.join(words))


def _name(folder: Path) -> str:
    """Return a name for the released model from its folder's, in the characters that the Hub allows."""
    return re.sub(r"[^a-z0-9]+", "-", plain_name(folder.resolve().name)).strip("-")[:60].strip("-") or "student"
