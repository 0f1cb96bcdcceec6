import pytest

from tests.support import fake_llm


@pytest.fixture
def llm(monkeypatch):
    with fake_llm.start(monkeypatch) as llm:
        yield llm
