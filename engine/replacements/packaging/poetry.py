"""poetry takes a package whole, unless it is named by a pattern or some files are excluded."""

from pathlib import PurePosixPath

from pathspec import GitIgnoreSpec

from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.replacements.packaging.project import Project

TABLE = ("tool", "poetry")


def include_folder(project: Project, module: PurePosixPath) -> None:
    file, folder = project.pyproject, module.with_name(FOLDER)
    data = folder / "targets" / "a.json"
    defaults = [
        {"include": name, **place}
        for place in ({}, {"from": "src"})
        for name in (project.name, f"{project.name}.py")
        if (project.root / place.get("from", "") / name).exists()
    ]
    listed = file.get(*TABLE, "packages")
    packages = listed or defaults[:1]

    def find_package(path: PurePosixPath) -> dict[str, str] | None:
        named = ((it, PurePosixPath(it.get("from", ""), it["include"])) for it in packages)
        return next((it for it, pattern in named if _matches([str(pattern)], path)), None)

    if not (package := find_package(module)):
        return
    is_left_out = not find_package(data)
    if is_left_out and (package.keys() & {"from", "to"} or not find_package(folder / "a.py")):
        own = package | {"include": str(folder.relative_to(package.get("from", "")))}
        file.extend((*TABLE, "packages"), [own] if listed else [package, own])
        is_left_out = False
    top = f"{folder.parts[0]}/**/{FOLDER}" if module.parent.parts else FOLDER
    forced = {"path": f"{top}/**/*.json", "format": ["sdist", "wheel"]}
    is_excluded = _matches(file.get(*TABLE, "exclude") or [], data)
    if (is_left_out or is_excluded) and forced not in (file.get(*TABLE, "include") or ()):
        file.extend((*TABLE, "include"), [forced])


def _matches(patterns: list[str], path: PurePosixPath) -> bool:
    return GitIgnoreSpec.from_lines(f"/{pattern}" for pattern in patterns).match_file(path)
