"""Reads a wrapper's text cheaply, so that other models' wrappers need no parsing."""

import hashlib
import json
import re
from collections.abc import Sequence

# A launch or a library call, in whichever of a wrapper's functions.
CALL = re.compile(
    r"^ +(?:\w+ = )?(\w+\.run|(?:extern_kernels|torch\.ops)[\w.]+)\(", re.MULTILINE
)
# A kernel's function, without its name.
BODY = re.compile(r"\ndef triton_\w*(\(.*(?:\n+    .*)+)")
# What torch 2.16 adds to a helper's name: that of its kernel, number and all.
HELPERS_KERNEL = re.compile(r"_triton_(?:poi|red|per)_\w+")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def operations_of(name: str) -> str:
    return re.sub(r"^triton_(poi_|red_|per_)?|_\d+$", "", name)


def bodies_in(source: str) -> set[str]:
    """Return cheap stand-ins for the kernels' fingerprints. They authorize nothing."""
    return {digest(HELPERS_KERNEL.sub("", body)) for body in BODY.findall(source)}


def in_order(calls: Sequence[str]) -> str:
    return "".join(f" {operations_of(call.removesuffix('.run'))} " for call in calls)
