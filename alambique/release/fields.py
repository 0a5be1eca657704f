"""Write a field student into a release, with the one Python file that runs it, and check that file."""

import ast
import inspect
import runpy
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from alambique.errors import InputError
from alambique.models.resolve import ModelRef
from alambique.models.students import load_student, stored_plan
from alambique.release.contents import Check, Contents, Format
from alambique.runtime import chain, decoding, plan, prediction, question, spelling, student, words

RUNNER, LABEL_RUNNER = "predict.py", "decide.py"
PROBES = "Olá, aqui é João: quero vinte cadeiras até 5 de março.", "Play it again at 7:30 pm!", ""


def choose_formats(model: ModelRef, wanted: list[Format]) -> list[Format]:
    stored_plan(model)
    if others := set(wanted) - {"onnx"}:
        raise InputError(
            f"--format {min(others)}: {model.name} is a field student, which ships as ONNX. "
            "For a language model, give `distill` --format gguf."
        )
    return ["onnx"]


def runner_source() -> str:
    """Return the modules of runtime/ as one file, which can be copied into any project."""
    imports, bodies = dict[str, None](), []
    for module in (prediction, words, question, chain, spelling, plan, decoding, student):
        source = inspect.getsource(module)
        heading = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports |= dict.fromkeys(line for line in map(ast.unparse, heading) if "alambique" not in line)
        bodies.append("\n".join(source.splitlines()[heading[-1].end_lineno :]).strip())
    return "\n\n\n".join([f'"""{student.__doc__}"""\n\n' + "\n".join(sorted(imports)), *bodies]) + "\n"


def write_and_check(contents: Contents, folder: Path) -> Contents:
    model = contents.model
    for name in ("config.json", student.MODEL_FILE, "tokenizer.json"):
        if (model.fetch() / name).is_file():
            shutil.copyfile(model.fetch() / name, folder / name)
    for name in (RUNNER, LABEL_RUNNER)[: 1 + bool(stored_plan(model).labels)]:
        (folder / name).write_bytes(runner_source().encode())
    ours, theirs = load_student(model), runpy.run_path(str(folder / RUNNER))["load"](folder)
    same = sum(asdict(a) == asdict(b) for a, b in zip(ours.predict(PROBES), theirs.predict(PROBES), strict=True))
    problem = None if same == len(PROBES) else "it gives other answers"
    return replace(contents, checks=[Check(RUNNER, "onnxruntime", len(PROBES), same, problem)])
