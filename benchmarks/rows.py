"""Saves rows in a CSV file that several runs share."""

import csv

from benchmarks.gates.rig import write_csv


def save_rows(path, rows, prefix):
    """In place of the earlier rows whose names have the prefix. The others stay."""
    earlier = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    rows = [*rows, *(each for each in earlier if not each["name"].startswith(prefix))]
    columns = dict.fromkeys((column for each in rows for column in each), "")
    write_csv(path, [columns | each for each in rows])
