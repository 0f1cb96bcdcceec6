"""A Python with all of this one's packages but one."""

import sysconfig
import venv
from pathlib import Path


def without(package, folder):
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] != package:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"
