"""How a candidate was made, as data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """A recipe names the rule that made a candidate. Code reads this, and never a description."""

    proposer: str
    rule: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # plain JSON
