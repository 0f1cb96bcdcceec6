"""Writes a benchmark's rows to a CSV file, which several runs may share."""

import csv
from pathlib import Path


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
