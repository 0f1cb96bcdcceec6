import pytest

from tests.support import fake_llm


@pytest.fixture
def llm(monkeypatch, tmp_path):
    # It is plain HTTP, yet each client would load every root certificate.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with fake_llm.start(monkeypatch) as llm:
        yield llm
