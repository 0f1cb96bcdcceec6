"""Exports the commit that a change is compared with."""

import contextlib
import logging
from collections.abc import Iterator

from kernelopt.bot.git.repository import Repository
from kernelopt.engine.core.comparison import Base
from kernelopt.engine.core.errors import KerneloptError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def export_base(
    repo: Repository, sha: str | None, max_slowdown: float | None
) -> Iterator[Base | None]:
    """Yield the base, or None if there is none. The search can do without one."""
    with contextlib.ExitStack() as stack:
        try:
            root = stack.enter_context(repo.export(sha)) if sha else None
        except (KerneloptError, OSError) as error:
            log.warning("nothing is compared, since the base cannot be read: %s", error)
            root = None
        yield Base(str(root), sha, max_slowdown) if root and sha else None
