"""Prepares a run directory for upload."""

import json
from dataclasses import replace
from pathlib import Path

from kernelopt.bot.pipeline import confinement
from kernelopt.engine import report
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.redaction import redact, redact_values
from kernelopt.engine.core.types import Host, Result
from kernelopt.engine.store.rundir import RunDirectory, write_atomically


def finalize(directory: RunDirectory, host: Host) -> Result:
    """Add the sandbox's notes to a finished run, redact its secrets, and return its result."""
    result = directory.read_result()
    if result.environment or any(target.outcome != "skipped" for target in result.targets):
        notes = dict.fromkeys((*confinement.list_notes(host), *result.notes))
        result = replace(result, notes=tuple(notes))
    write_atomically(directory.report, report.render(result).encode())
    directory.write_result(result)
    _redact_run(directory)
    return directory.read_result()


def _redact_run(directory: RunDirectory) -> None:
    """Redact every file but the patch, whose bytes are those that the gates passed."""
    for file in sorted(directory.path.rglob("*")):
        top = file.relative_to(directory.path).parts[0]
        if file.is_symlink():
            file.unlink()  # an upload would follow it
        elif file.is_file() and top not in ("patch", "patch.json", directory.diff.name):
            _redact_file(file)


def _redact_file(file: Path) -> None:
    text = file.read_bytes().decode(errors="surrogateescape")
    if file.suffix == ".jsonl":
        redacted = "\n".join(map(_redact_document, text.split("\n")))
    else:
        redacted = _redact_document(text) if file.suffix == ".json" else redact(text)
    if redacted != text:
        write_atomically(file, redacted.encode(errors="surrogateescape"))


def _redact_document(text: str) -> str:
    if redact(text) == text:
        return text
    with ignoring("parsing a torn line", ValueError):
        return json.dumps(redact_values(json.loads(text)))
    return redact(text)
