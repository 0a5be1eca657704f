"""Write a release folder: whole or not at all, the same bytes every time, and without a local path."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from alambique.config.loading import to_table, to_toml
from alambique.config.locations import public_name, rewrite
from alambique.errors import AlambiqueError
from alambique.files import atomic_folder, check_new_folder, write_json
from alambique.models.lineage import write_release_history
from alambique.models.resolve import ModelRef
from alambique.release.card import model_card
from alambique.release.checksums import write_checksums
from alambique.release.contents import Contents, ReleaseOptions
from alambique.release.extras import SCHEMA_FILE, read_extras
from alambique.release.kinds import kind_of
from alambique.release.planning import decide_contents
from alambique.runs.gates import write_gates

log = logging.getLogger(__name__)


def release(
    model: ModelRef,
    out: Path,
    options: ReleaseOptions,
    dry_run: bool = False,
    score: Callable[[Path], None] | None = None,
) -> dict[str, Any]:
    """Write the release. `score` is given its weights before the card is written, and may add to the run's extras."""
    check_new_folder(out)
    contents, kind = decide_contents(model, options), kind_of(model)
    result = {"name": contents.name, "version": contents.version, "license": contents.licence.id}
    if dry_run:
        return result
    with atomic_folder(out) as folder:
        contents = kind.write_and_check(contents, folder)
        if contents.problems and not options.force:
            raise AlambiqueError(
                f"the release would not behave as {model.name} does, so it was not kept. {contents.problems[0]}. "
                "Choose another --format, or release it all the same with --force, and its card will say so."
            )
        for problem in contents.problems:
            log.warning("%s.", problem)
        if score:
            score(folder)
            # The schema stays as it was restated for the release's own format.
            scored = {name: value for name, value in read_extras(model).items() if name != SCHEMA_FILE}
            schema = {name: value for name, value in contents.extras.items() if name == SCHEMA_FILE}
            contents = replace(contents, extras=schema | scored)
        _write_records(contents, folder)
        (folder / "README.md").write_bytes(model_card(contents, kind.describe(contents), folder).encode())
        write_checksums(folder)
    return result | {
        "out": str(out),
        "files": {file.name: file.stat().st_size for file in sorted(out.iterdir())},
        "gguf": [asdict(file) for file in contents.gguf_files],
        "checks": [asdict(check) for check in contents.checks],
    }


def _write_records(contents: Contents, folder: Path) -> None:
    """Write how the model was trained and judged, how to use its answers, and its licence."""
    run = contents.model.run
    if run and contents.recipe and not contents.adapter_only:
        recipe = rewrite(to_table(contents.recipe), public_name, public_name)
        (folder / "recipe.toml").write_bytes(to_toml(recipe).encode())
        if run.log_file.exists():
            shutil.copyfile(run.log_file, folder / "log.jsonl")
    write_gates(contents.gates, folder)
    if not contents.adapter_only:  # An adapter is never used without its base, which has its own history.
        write_release_history(contents.model, folder)
    for name, value in contents.extras.items():
        write_json(folder / name, value)
    (folder / "LICENSE").write_bytes(contents.licence.text)
    if contents.licence.notice:
        (folder / "NOTICE").write_bytes(contents.licence.notice)
