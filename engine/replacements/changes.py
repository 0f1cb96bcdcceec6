"""Says what each file in a patch is for, so that a reviewer knows which ones to read."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import FileChange, FileRole
from kernelopt.engine.replacements import activation, folders, packaging, scaffold
from kernelopt.engine.replacements.manifest import FOLDER, KERNELS
from kernelopt.engine.store.checkout import Checkout


def summarize(checkout: Checkout) -> tuple[FileChange, ...]:
    """Return the patch's files, with those of one folder that have one role counted together."""
    counts = Counter(
        (*_classify(checkout, path), new is None) for path, new in sorted(checkout.patch.items())
    )
    return tuple(FileChange(*key, count) for key, count in counts.items())


def list_notes(checkout: Checkout) -> Iterator[str]:
    """Say which folders a wheel may lack, since their build could not be extended."""
    written = (path for path, new in checkout.patch.items() if new and folders.is_data_file(path))
    for folder in sorted({PurePosixPath(path.partition(FOLDER)[0], FOLDER) for path in written}):
        for path in sorted(folders.find_activators(checkout, folder))[:1]:
            try:
                packaging.include_folder(checkout, PurePosixPath(path))
            except (packaging.UnknownBuild, BadInput) as reason:
                yield (
                    f"The build was left as it is, since {reason}. A wheel gets the speedup only "
                    f"if it holds the Python and JSON files of {folder}."
                )


def _classify(checkout: Checkout, path: str) -> tuple[str, FileRole]:
    before, found, inside = f"/{path}".partition(f"/{FOLDER}/")
    folder = f"{before}{found}"[1:]
    if folders.is_data_file(path):
        return path, "data"
    if found and (inside in scaffold.TOP_LEVEL or inside.startswith(f"{scaffold.RUNTIME}/")):
        return folder, "runtime"
    if found:
        return folder + f"{KERNELS}/" * inside.startswith(f"{KERNELS}/"), "kernels"
    if PurePosixPath(path).name in packaging.BUILD_FILES:
        return path, "build"
    old, new = (it.read(path) or b"" for it in (checkout.original, checkout))
    is_only_that = activation.remove_activation(old) == activation.remove_activation(new)
    return path, "activation" if is_only_that else "edit"
