"""Describe a field student on its card: what it reads from a text, and how to run it."""

from alambique.models.students import stored_plan
from alambique.release.card.escaping import text
from alambique.release.card.page import Description
from alambique.release.contents import Contents
from alambique.runtime.spelling import PARSERS
from alambique.runtime.student import MAX_CHARS

LISTED_FIELDS = 60
PARTS = {"linear": "a linear model on hashed word features", "network": "a small network"}


def describe_field_student(contents: Contents) -> Description:
    plan, stored = stored_plan(contents.model), contents.model.config["student"]
    spans, labels = ({each.field for each in kind} for kind in (plan.tags, plan.heads))
    made = {
        name: " or ".join(w for w, names in (("a span", spans), ("a label", labels)) if name in names)
        for name in sorted(spans | labels)
    }
    rows = [f"| {text(name)} | {how} |" for name, how in made.items()]
    needs = dict.fromkeys(name for tag in plan.tags for name in PARSERS.get(tag.spelling.kind, ()))
    code = (
        'import runpy\n\nmodel = runpy.run_path("predict.py")["load"](".")\n'
        'for result in model.predict(["your text"]):\n'
        "    print(result.value, result.confidence, result.sure, result.spans)"
    )
    return Description(
        noun="field student",
        metadata={"library_name": "onnx"},
        tags=["field-student", "onnx"],
        context=None,
        confidence="its estimate that the whole answer is right",
        figures=[],
        usage=[
            f"From this folder, after `pip install {' '.join(['numpy', 'onnxruntime', 'tokenizers', *needs])}`:",
            f"```python\n{code}\n```",
            "Or copy predict.py into your project, and call `predict.load(FOLDER)`. With Alambique:",
            "```sh\nalambique predict . --data rows.csv --out answers.csv\nalambique serve .\n```",
            f"The student is {' joined with '.join(PARTS[part] for part in stored['parts'])}. It reads up to "
            f"{MAX_CHARS:,} characters, and builds each answer from spans of its input and from labels:",
            "\n".join(["| Field | Made from |", "| --- | --- |", *rows[:LISTED_FIELDS]]),
        ],
    )
