"""The statement in a user's module that activates the replacement folder beside it."""

import logging
from pathlib import PurePosixPath

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.replacements import packaging
from kernelopt.engine.replacements.activation import import_order, loading
from kernelopt.engine.replacements.activation.statements import (
    has_format_1_line,
    is_activated,
    is_activation,
    remove_activation,
)
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import Patch

__all__ = ["activate", "is_activated", "is_activation", "remove_activation"]

log = logging.getLogger(__name__)


def activate(checkout: Checkout, path: str) -> Patch:
    """Return a patch with which the module activates its folder, also when built into a wheel."""
    source, module = checkout.read(path) or b"", PurePosixPath(path)
    try:
        patch, is_shipped = dict(packaging.include_folder(checkout, module)), True
    except (packaging.UnknownBuild, BadInput) as reason:
        log.debug("a wheel may lack the folder of %s, so it is not imported: %s", path, reason)
        patch, is_shipped = {}, False
    if has_format_1_line(source):
        source = remove_activation(source)
    if not is_activated(source):
        statement = loading.choose_statement(checkout, module, source, is_shipped=is_shipped)
        source = import_order.add_activation(checkout, module, source, statement)
    return {**patch, path: source}
