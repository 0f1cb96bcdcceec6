"""Installs what the Action needs, once for each runner, and becomes `kernelopt action`.

kernelopt itself runs from the Action's own files, so a new release reuses the environment for as
long as its dependencies stay the same.
"""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOR_THE_WORKER = {"numpy", "torch", "triton"}
FOR_THE_SERVICE = {"dbos", "flask", "psycopg", "sqlalchemy", "structlog", "waitress"}
KEEP_UNUSED_S = 14 * 24 * 3600

BOOT = "import sys; sys.path.insert(0, sys.argv.pop(1)); import kernelopt.__main__"


def requirements(*, has_own_python: bool) -> list[str]:
    try:
        import tomllib
    except ImportError:
        sys.exit("kernelopt: python3 on this runner is older than 3.11. Add actions/setup-python.")
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    unused = FOR_THE_SERVICE | (FOR_THE_WORKER if has_own_python else set())
    return [line for line in listed if re.split(r"[^\w-]", line)[0] not in unused]


def prepare(packages: list[str]) -> Path:
    """Return the interpreter of an environment that has these packages."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelopt", "venvs")
    cache.mkdir(parents=True, exist_ok=True)
    identity = repr((os.path.realpath(sys.executable), sys.version, packages))
    folder = cache / hashlib.sha256(identity.encode()).hexdigest()[:16]
    python, stamp = folder / "bin" / "python", folder / "last-used"
    # Runners on one machine share the cache.
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            print(f"Installing {', '.join(packages)}", flush=True)
            install(folder, packages)
        stamp.touch()
        for other in cache.glob("*/last-used"):
            if time.time() - other.stat().st_mtime > KEEP_UNUSED_S:
                other.unlink()
                shutil.rmtree(other.parent)
    return python


def install(folder: Path, packages: list[str]) -> None:
    # Isolated and without the secrets: the working directory may hold a pull request's files.
    secrets = ("GITHUB_TOKEN", "OPENAI_API_KEY")
    environment = {name: value for name, value in os.environ.items() if name not in secrets}
    pip = [str(folder / "bin" / "python"), "-I", "-m", "pip", "--disable-pip-version-check"]
    for command, advice in (
        ([sys.executable, "-I", "-m", "venv", "--clear", str(folder)], "install python3-venv"),
        ([*pip, "install", "--quiet", *packages], "pip says why above"),
    ):
        if subprocess.run(command, env=environment, check=False).returncode:
            shutil.rmtree(folder, ignore_errors=True)
            sys.exit(f"kernelopt: could not install its dependencies: {advice}")


def main() -> None:
    own_python = os.environ.get("KERNELOPT_PYTHON", "")
    python = prepare(requirements(has_own_python=bool(own_python)))
    flags = [f"--python={own_python}"] if own_python else []
    flags.append(f"--sandbox={os.environ.get('KERNELOPT_SANDBOX', '').strip() or 'auto'}")
    folders = map(str.strip, os.environ.get("KERNELOPT_DATA", "").splitlines())
    flags += [f"--data={folder}" for folder in folders if folder]
    os.execv(python, [str(python), "-I", "-c", BOOT, str(ROOT / "src"), "action", *flags])


if __name__ == "__main__":
    main()
