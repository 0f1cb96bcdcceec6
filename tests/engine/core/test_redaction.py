import time
import uuid
from pathlib import Path

import pytest

from kernelopt.engine import report
from kernelopt.engine.core.redaction import MASK, redact, redact_one, register
from kernelopt.engine.report import text

BODY = "aB3dE6gH9" * 4
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}\nZz==\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    "token",
    [
        *(prefix + BODY for prefix in ("ghp_", "ghs_", "github_pat_11A_", "hf_", "sk-proj-")),
        *(prefix + BODY for prefix in ("nvapi-", "xoxb-", "glpat-", "AIza")),
        "AKIA" + "A1B2" * 4,
        f"eyJ{BODY}.eyJ{BODY}.{BODY}",
        PEM,
        PEM[:90],
    ],
)
def test_token_shaped_text_is_masked(token):
    assert redact(f"it said '{token}', twice") == f"it said '{MASK}', twice"
    assert redact(repr(f"a\n{token}")) == repr(f"a\n{MASK}")


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://ci:{}@db/jobs",
        "https://{}@example.com/a.git",
        "AUTHORIZATION: basic {}",
        "aws_secret_access_key = {}",
        "https://example.com/a?token={}&b=1",
    ],
)
def test_a_credential_is_known_by_its_place(template):
    assert redact(template.format(BODY + "0000")) == template.format(MASK)


def test_known_secrets_are_masked_whole_quoted_or_cut_short(monkeypatch):
    inherited, minted = uuid.uuid4().hex, f"p@ss/{uuid.uuid4().hex}"
    monkeypatch.setenv("WANDB_API_KEY", f"{inherited}\n")
    register(minted)
    quoted = minted.replace("@", "%40").replace("/", "%2F")
    assert redact(f"{inherited} {minted} {quoted} {inherited[:20]}…") == f"{MASK} " * 3 + f"{MASK}…"


def test_harmless_values_and_code_are_left_alone(monkeypatch, tmp_path):
    harmless = {
        "OPENAI_API_KEY": "anything",
        "SSH_AUTH_SOCK": str(tmp_path),
        "GIT_AUTHOR_NAME": "kernelopt[bot]",
        "USE_AUTH": "1",
        "GITHUB_SHA": "f0ecc90" + "1a2" * 11,
    }
    for name, value in harmless.items():
        monkeypatch.setenv(name, value)
    recorded = Path(__file__).parents[2] / "recorded/run"
    samples = [
        *harmless.values(),
        "hf_hub_download_with_a_long_name(mask-0123456789abcdef0123456789)",
        "ssh://git@example.com:22/a.git http://localhost:8000/a@b",
        *((recorded / name).read_text() for name in ("patch.diff", "journal.jsonl", "report.md")),
    ]
    assert list(map(redact, samples)) == samples


def test_text_is_redacted_before_it_is_shortened_or_escaped():
    line = f"{'a' * 40} ghp_{BODY}"
    for shown in (text.shorten(line, 60), text.escape(line), report.sanitize(line)):
        assert BODY[-9:] not in shown


@pytest.mark.parametrize("unit", ["sk-", "://a:", "-eyJ", "-----BEGIN PRIVATE KEY-----", " "])
def test_repetitive_text_is_quick(unit):
    started = time.process_time()
    redact(unit * (100_000 // len(unit)))
    assert time.process_time() - started < 2


def test_code_loses_the_one_secret_and_nothing_that_only_resembles_one():
    code = f"hf_{'a' * 24} = none"
    assert redact_one("none", code) == code
    assert redact_one("a-long-key", f"{code}  # a-long-key") == f"{code}  # {MASK}"
