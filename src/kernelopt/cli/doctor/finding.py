"""The answer of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]  # a warning: kernelopt runs, but does less
    detail: str
    fix: str = ""
