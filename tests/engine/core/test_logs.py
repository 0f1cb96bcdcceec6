import gc
import weakref

import pytest

from kernelopt.engine.core.logs import ignoring


def test_a_listed_error_is_logged_and_any_other_is_raised(caplog):
    with caplog.at_level("DEBUG", "kernelopt"), ignoring("the lookup", KeyError):
        raise KeyError("name")
    assert caplog.messages == ["gave up the lookup: KeyError('name')"]
    with pytest.raises(ValueError), ignoring("the lookup", KeyError):
        raise ValueError


def test_the_failed_frames_are_freed_at_once():
    held = []

    def fail():
        tensor = set()
        held.append(weakref.ref(tensor))
        raise KeyError

    gc.disable()
    try:
        with ignoring("it", KeyError):
            fail()
        assert held[0]() is None
    finally:
        gc.enable()
