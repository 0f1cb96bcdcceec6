"""hatch takes a package whole, but for what its patterns and `.gitignore` leave out."""

from pathlib import PurePosixPath
from typing import Any

from pathspec import GitIgnoreSpec

from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.replacements.packaging.files import UnknownBuild
from kernelopt.engine.replacements.packaging.project import Project

BUILD = ("tool", "hatch", "build")
SAMPLES = ("__init__.py", "kernels/a.py", "targets/a.json")
ARTIFACTS = (f"**/{FOLDER}/**/*.py", f"**/{FOLDER}/**/*.json")


def include_folder(project: Project, module: PurePosixPath) -> None:
    for target in ("wheel", "sdist"):  # a wheel is often built from the sdist
        _include_in(project, (*BUILD, "targets", target), module)


def _include_in(project: Project, table: tuple[str, ...], module: PurePosixPath) -> None:
    file, folder = project.pyproject, module.with_name(FOLDER)

    def locate(setting: str) -> tuple[str, ...]:
        return (*(BUILD if file.get(*table, setting) is None else table), setting)

    def get(setting: str) -> Any:
        return file.get(*locate(setting)) or ()

    if str(module) in get("force-include"):
        raise UnknownBuild(f"hatch copies {module} alone")
    listing = "only-include" if get("only-include") else "packages"
    if not (roots := get(listing)) and not get("include") and table[-1] == "wheel":
        if str(module) == f"{project.name}.py":
            file.extend((*table, "only-include"), [str(module), FOLDER])
        elif project.name not in module.parts[:2]:
            return
    if roots and not any(module.is_relative_to(root) for root in roots):
        return
    if roots and not any(folder.is_relative_to(root) for root in roots):
        file.extend(locate(listing), [str(folder)])
    texts = (project.checkout.read(str(at / ".gitignore")) for at in (project.folder / "_").parents)
    ignored = b"" if get("ignore-vcs") else next(filter(None, texts), b"")
    excluded = GitIgnoreSpec.from_lines(
        [*ignored.decode(errors="replace").splitlines(), *get("exclude")]
    )
    included = GitIgnoreSpec.from_lines(["*"] if roots else get("include") or ["*"])
    forced = GitIgnoreSpec.from_lines(get("artifacts"))

    def is_taken(path: PurePosixPath) -> bool:
        is_chosen = included.match_file(path) and not excluded.match_file(path)
        return forced.match_file(path) or is_chosen

    is_whole = not get("only-packages") and all(is_taken(folder / name) for name in SAMPLES)
    if is_taken(module) and not is_whole:
        file.extend(locate("artifacts"), [it for it in ARTIFACTS if it not in get("artifacts")])
