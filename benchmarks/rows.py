"""Writes a benchmark's rows to a CSV file, which several runs may share."""

import csv
import subprocess
from pathlib import Path


def find_commit():
    return subprocess.getoutput("git rev-parse --short HEAD")


def add_commit_flag(parser):
    parser.add_argument(
        "--commit", default=find_commit(), help="kernelopt's, where git cannot tell"
    )


def describe_setup(environment, commit):
    """Return the columns that say where a row was measured."""
    return {
        "gpu": environment and environment.gpu,
        "torch": environment and environment.torch,
        "commit": commit,
    }


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys(), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def save_rows(path, rows, prefix):
    """In place of the earlier rows whose names have the prefix. The others stay."""
    earlier = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    rows = [*rows, *(each for each in earlier if not each["name"].startswith(prefix))]
    columns = dict.fromkeys((column for each in rows for column in each), "")
    write_csv(path, [columns | each for each in rows])
