"""Reads a kernel's IR for programs that each store a value of their own in the same place.

Running it may never show that race: on some GPUs the programs are always far enough apart.
"""

import re
from collections import defaultdict

Axes = frozenset[int]

NAME = re.compile(r"%[\w.$-]+")
PROGRAM_ID = re.compile(r"tt\.get_program_id ([xyz])")
# What these give differs from program to program, or may.
UNKNOWN = re.compile(r"tt\.atomic_|tt\.elementwise_inline_asm|tt\.func private")
ENDS_A_REGION = ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
EVERY_AXIS = frozenset(range(3))


def colliding_axes(ir: str) -> tuple[int, ...]:
    """Return the grid axes along which a store's value varies, but not its address or condition."""
    lines = [line.strip() for line in ir.splitlines()]
    carried: dict[int, Axes] = defaultdict(frozenset)
    while True:
        before = dict(carried)
        found = _follow(lines, carried)
        if carried == before:
            return tuple(sorted(found))


def _follow(lines: list[str], carried: dict[int, Axes]) -> Axes:
    """Make one pass. `carried` gathers what each region depends on, by the line that opens it."""
    varies: dict[str, Axes] = defaultdict(frozenset)
    regions: list[int] = []
    found = branched = Axes()
    for number, line in enumerate(lines):
        if line.startswith("}"):
            regions = regions if line.endswith("{") else regions[:-1]
            continue
        names = NAME.findall(line)
        defined = _find_definitions(line)
        axes = Axes().union(*(varies[name] for name in names if name not in defined))
        axes |= {"xyz".index(axis) for axis in PROGRAM_ID.findall(line)}
        axes |= EVERY_AXIS if UNKNOWN.search(line) else Axes()
        path = branched.union(*(carried[opening] for opening in regions))
        if line.startswith("tt.store "):
            address, value, *mask = (varies[name] for name in names)
            found |= value.difference(address, *mask, path)
        elif line.startswith("cf."):
            branched |= axes
        elif line.startswith("^"):
            axes = path
        elif line.startswith(ENDS_A_REGION):
            carried[regions[-1]] |= axes
        elif line.endswith("{"):
            regions.append(number)
            axes = carried[number] = carried[number] | axes
        varies.update(dict.fromkeys(defined, axes))
    return found


def _find_definitions(line: str) -> set[str]:
    """Return the names that a line defines: results, loop variables and block arguments."""
    if line.startswith(("^", "tt.func")):
        return set(NAME.findall(line))
    results = line.partition(" = ")[0] if line.startswith("%") else ""
    return {*NAME.findall(results), *re.findall(rf"({NAME.pattern}) = ", line)}
