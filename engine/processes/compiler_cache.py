"""Repairs a compiler cache that a full disk, a power cut or a cleaning job has damaged.

Inductor and Triton trust any file that exists, so one bad file fails every later run. They write
again what is missing, so to repair a file is to remove it.
"""

import base64
import hashlib
import json
import logging
import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

from kernelopt.engine.core.errors import CouldNotRun

log = logging.getLogger(__name__)

# Reading a large cache takes seconds, so only these errors lead to it.
_SYMPTOMS = re.compile(
    r"InductorError|BackendCompilerFailed|compile_tasks|DecodeError|marshal|ELF|file too short"
    r"|kernel image|Bus error|KeyError: '(cubin|ptx|tt\w*ir)'|/(inductor|triton)/\w\w"
)
_ELF_MAGIC = b"\x7fELF"
_ELF_HEADER = struct.Struct("<4s36xQ10xHH2x")  # magic; the section table's offset, stride, length


def repair(cache: Path, error: str) -> bool:
    """If `error` may come from the cache, remove what is damaged. Tell whether anything was."""
    if not _SYMPTOMS.search(error):
        return False
    damaged = set(_find_damage(cache))
    if "marshal" in error:
        damaged.update(cache.glob("bytecode"))
    try:
        for path in damaged:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    except FileNotFoundError as missing:
        log.debug("another run is repairing the compiler cache: %s", missing)
    except OSError as problem:
        raise CouldNotRun(f"the compiler cache is damaged: delete {cache} ({problem})") from None
    return bool(damaged)


def _find_damage(cache: Path) -> Iterator[Path]:
    # A worker can write here, so nothing is removed that a link leads to.
    for compiler in ("inductor", "triton"):
        for file in (cache.resolve() / compiler).glob("*/*"):
            if file.is_file() and file.resolve() == file and not _is_intact(file):
                yield file.parent if compiler == "triton" else file


def _is_intact(file: Path) -> bool:
    try:
        if file.suffix == ".py":
            return _is_named_by_hash(file) or not re.fullmatch("c[a-z2-7]{51}", file.stem)
        if file.suffix in (".so", ".cubin"):
            with file.open("rb") as binary:
                magic, offset, stride, length = _ELF_HEADER.unpack(binary.read(_ELF_HEADER.size))
            return bool(magic == _ELF_MAGIC and offset + stride * length <= file.stat().st_size)
        if file.suffix in (".json", ".best_config"):
            content = json.loads(file.read_bytes())
            group = content["child_paths"] if file.name.startswith("__grp__") else {}
            return all(file.with_name(name).exists() for name in group)
        return file.suffix not in (".ttir", ".ptx") or file.stat().st_size > 0
    except FileNotFoundError:  # the compiler writes it again
        return True
    except (ValueError, KeyError, TypeError, struct.error) as error:
        log.debug("%s is damaged: %r", file, error)
        return False


def _is_named_by_hash(file: Path) -> bool:
    """Tell whether the name is Inductor's hash of the text. It rewrites its few exceptions."""
    digest = hashlib.sha256(file.read_bytes().strip()).digest()
    return file.stem == "c" + base64.b32encode(digest)[:51].decode().lower()
