"""Writes winners as a replacement folder, plus the one line that activates it."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path, PurePosixPath

import kernelopt
from kernelopt.engine.backends.inductor.site import RegionWinner
from kernelopt.engine.core import codec, library_calls
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements import folders
from kernelopt.engine.replacements.activation import add_activation
from kernelopt.engine.replacements.manifest import FOLDER, Entry, Launches
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import Patch

RUNTIME = Path(kernelopt.__file__).with_name("runtime")

PACKAGE_DOCSTRING = '''"""Verified kernels that stand in for some of torch.compile's own.

manifest.json says when each one applies and how it is launched. When you package your code,
include that file. To undo, delete this folder and the line that names it.
"""
'''

LOADER = '''"""Activates this folder for a module that runs this file by its path."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path


def activate():
    folder = Path(__file__).parent.resolve()
    name = f"kernelopt_{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}.runtime.folder").activate(folder)
'''


def folder_of(capture: Capture) -> PurePosixPath:
    return PurePosixPath(capture.module_path).with_name(FOLDER)


def file_name(winner: RegionWinner) -> str:
    """Return a name that entries share only for the same code, on any GPU, torch or target."""
    if call := winner.site.region.library:
        operations = library_calls.get_name(call)
    else:
        kernel = winner.candidate.plan.steps[-1].kernel
        operations = kernel.removeprefix("kernelopt_fused_").rpartition("_")[0].strip("_")
    digest = codec.digest([winner.site.region.id, winner.candidate.id])
    return f"{operations[:40]}_{digest[:8]}.py"


def build(
    checkout: Checkout, target: Target, capture: Capture, winners: Sequence[RegionWinner]
) -> Patch:
    """Return the patch. The winners displace the target's replacements that they overlap."""
    folder = folder_of(capture)
    taken = {call for winner in winners for call in winner.site.region.calls}
    entries = [
        entry
        for entry in folders.entries_in(checkout, folder)
        if not folders.belongs_to(checkout, entry, target, capture.environment)
        or not any(taken & region.calls for region in folders.regions_served(entry, capture))
    ]
    entries += [_entry(winner, target, capture) for winner in winners]
    files = {file_name(winner): _kernel_file(winner) for winner in winners}
    files |= {f"runtime/{file.name}": file.read_bytes() for file in RUNTIME.glob("*.py")}
    files["runtime.py"] = LOADER.encode()
    files["__init__.py"] = PACKAGE_DOCSTRING.encode()
    patch = {**folders.set_entries(checkout, folder, entries)}
    patch |= {str(folder / name): content for name, content in files.items()}
    patch[capture.module_path] = add_activation(checkout.read(capture.module_path) or b"")
    return {path: content for path, content in patch.items() if content != checkout.read(path)}


def _kernel_file(winner: RegionWinner) -> bytes:
    about = (
        f"Stands in for {', '.join(winner.site.region.kernels)}: {winner.candidate.description}."
    )
    docstring = textwrap.fill(
        about.replace('"', "'").replace("\\", "/"), 96, break_long_words=False
    )
    return f'# flake8: noqa\n"""{docstring}\n"""\n\n{winner.candidate.plan.source}'.encode()


def _entry(winner: RegionWinner, target: Target, capture: Capture) -> Entry:
    region, plan, environment = winner.site.region, winner.candidate.plan, capture.environment
    # For each dynamic size, these are the values that it was verified at.
    sizes = list(zip(*(each.region.sizes for each in (winner.site, *winner.below)), strict=True))
    kin = [region, *(other for other in capture.regions if other.family == region.family)]
    return Entry(
        file=file_name(winner),
        description=winner.candidate.description,
        replaces=region.kernels,
        target=target,
        gpu=environment.gpu,
        capability=environment.capability,
        torch=environment.torch,
        triton=environment.triton,
        guard=region.guard,
        launches=len(region.kernels),
        sizes=tuple((min(seen), max(seen)) for seen in sizes),
        family=region.family,
        left_alone=tuple(sorted({other.guard for other in kin} - {region.guard})),
        plan=Launches.of(plan),
        library=region.library,
        multiples=tuple(math.gcd(*seen) or 1 for seen in sizes),
        in_proportion=tuple(_in_proportion(sizes)),
        bodies=tuple(sorted({other.bodies for other in kin})),
        multiprocessors=environment.multiprocessors,
    )


def _in_proportion(sizes: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """Pair each size that varies with the first one that it grows in step with."""
    leaders: dict[tuple[Fraction, ...], int] = {}
    for at, seen in enumerate(sizes):
        if min(seen) < max(seen):
            leader = leaders.setdefault(tuple(Fraction(size, max(seen)) for size in seen), at)
            if leader != at:
                yield leader, at
