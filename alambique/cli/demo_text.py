"""The demo's default text: the manual inside every Python, and the standard library's docstrings."""

import ast
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from alambique.data.rows.prose import cut_documents

NOT_PROSE = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "lib2to3", "pydoc_data"}
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def python_manual() -> Iterator[str]:
    from pydoc_data.topics import topics

    for text in (*topics.values(), *_module_texts()):
        yield from cut_documents(text.splitlines(keepends=True))


def _module_texts() -> Iterator[str]:
    """Parsed, never imported: importing `antigravity` opens a browser."""
    root = Path(sysconfig.get_path("stdlib"))
    tops = sorted(path for path in root.iterdir() if path.name not in NOT_PROSE)
    for file in (file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])):
        if file.suffix == ".py" and not NOT_PROSE & set(file.relative_to(root).parts):
            try:
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(file.read_bytes())
            except (SyntaxError, ValueError):
                continue
            yield "\n\n".join(_docstrings(tree))


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, DOCUMENTED):
        if (found := ast.get_docstring(node)) and found.isascii():
            yield found
        for child in node.body:
            yield from _docstrings(child)
