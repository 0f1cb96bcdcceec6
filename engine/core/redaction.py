"""Removes secrets from text before it is posted, logged or stored.

    >>> redact("cannot reach https://ci:hunter2@example.com")
    'cannot reach https://ci:[redacted]@example.com'

This stops accidents. Code that can read a secret can also encode it, which is the sandbox's job.
"""

import functools
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

MASK = "[redacted]"
MIN_SECRET_LENGTH = 8
# This much of a known secret's start is enough to recognise one that was cut short.
_PREFIX_LENGTH = 12

_SECRET_NAME = re.compile(
    r"TOKEN(?!S|IZ)|SECRET|PASS(WOR|WD|PHRASE)|CREDENTIAL|KEY(?!_VALUE|BOARD)|AUTH(?!OR(_|$))"
    r"|PRIVATE|COOKIE|WEBHOOK|CONNECTION_STRING|(^|_)(PAT|PASS|JWT|DSN|CREDS)(_|$)|_PWD$",
    re.IGNORECASE,
)
# Local LLM servers take any word as their key, and hiding that word would garble reports.
_PLACEHOLDER = re.compile(r"[a-z]{,11}")

_TOKENS = (
    r"gh[opsur]_(?:[A-Za-z0-9]{20}|\d+_eyJ)[\w-]*(?:\.[\w-]{10,})*",
    r"github_pat_\w{20,}",
    r"(?:hf|api_org|gsk|npm|[sr]k_live)_[A-Za-z0-9]{24,}",
    r"(?:sk|nvapi|glpat|xai|xapp|xox[a-z])-(?=[\w-]{,40}[A-Z0-9])[\w-]{20,}",
    r"(?:pypi-AgE|wandb_v1_|dckr_pat_|AIza|ya29\.)[\w-]{20,}",
    r"A[KS]IA[A-Z0-9]{16}\b",
    r"eyJ[\w-]{8,4096}\.eyJ[\w-]{8,}(?:\.[\w-]*)?",
)
# In a repr or a URL, the character before a token is the end of an escape sequence.
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=\\x00)|(?<=%[0-9A-F]{2}))"
_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        # A key that was cut short has no last line.
        r"(?P<kept>)-----BEGIN [A-Z ]{,30}PRIVATE KEY[A-Z ]{,6}-----"
        r"(?:(?:(?!-----)[\s\S])*-----END [A-Z ]+-----|(?:(?:\s|\\n)*[A-Za-z0-9+/=]{16,})*)",
        r"(?P<kept>://[^\s/:@\"']{,256}:)[^\s/\"']{1,2048}(?=@)",
        r"(?P<kept>://)[\w-]{32,256}(?=@)",
        r"(?P<kept>://hooks\.slack\.com/services/)[\w/]+",
        r"(?i)(?P<kept>authorization[\"']?[:=] ?[\"']?(?:basic|bearer|token) )[\w.+/=~-]{8,}",
        r"(?i)(?P<kept>(?:secret_?access_?key|session_?token)[\"']? ?[:=] ?[\"']?)[a-z0-9+/=]{40,}",
        r"(?i)(?P<kept>[?&](?:access_token|token|api_?key|sig|x-amz-signature)=)[\w.%+/=~-]{16,}",
        rf"(?P<kept>){_WORD_START}(?:{'|'.join(_TOKENS)})",
    )
)

_registered: set[str] = set()


def register(secret: str) -> None:
    """Redact `secret` from now on. This is for those that are not in the environment."""
    _registered.add(secret)


def redact(text: str) -> str:
    """Return `text` with each known secret, and all that is shaped like a token, masked."""
    named = frozenset(os.environ[name].strip() for name in os.environ if is_secret_name(name))
    for secret in _spellings(named, frozenset(_registered)):
        text = _mask_with_prefixes(secret, text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<kept>{MASK}", text)
    return text


def redact_one(secret: str, text: str) -> str:
    """Mask `secret` and nothing else. This is for code, which `redact` could corrupt."""
    return text.replace(secret, MASK) if len(secret) >= MIN_SECRET_LENGTH else text


def redact_abbreviated(secret: str, text: str) -> str:
    """Mask `secret` where an error message quotes only its ends, as in `sk-proj-****abcd`."""
    start, end = re.escape(secret[:MIN_SECRET_LENGTH]), re.escape(secret[-4:])
    pattern = rf"{start}\S*|\S*[*.…]{end}\b"
    return re.sub(pattern, MASK, text) if len(secret) >= MIN_SECRET_LENGTH else text


def redact_values(data: Any) -> Any:
    """Redact each string in JSON-like data. Redacting its text instead could break the syntax."""
    if isinstance(data, dict):
        return {key: redact_values(value) for key, value in data.items()}
    if isinstance(data, list):
        return [redact_values(item) for item in data]
    return redact(data) if isinstance(data, str) else data


@functools.cache
def is_secret_name(name: str) -> bool:
    """Tell whether an environment variable's name suggests that it holds a secret."""
    return bool(_SECRET_NAME.search(name))


def has_token(text: str) -> bool:
    """Tell whether any part of `text` is shaped like a token, a private key or a password."""
    return any(pattern.search(text) for pattern in _PATTERNS)


@functools.lru_cache(maxsize=1)
def _spellings(named: frozenset[str], registered: frozenset[str]) -> list[str]:
    """Return each secret as it is, in a repr and in a URL, with the longest first."""
    secrets = {value for value in named if not _is_harmless(value)} | registered
    spellings = {
        spelling
        for secret in map(str.strip, secrets)
        if len(secret) >= MIN_SECRET_LENGTH
        for spelling in (secret, repr(secret)[1:-1], quote(os.fsencode(secret), safe=""))
    }
    return sorted(spellings, key=len, reverse=True)


def _is_harmless(value: str) -> bool:
    """Tell whether a secret-looking variable holds only a placeholder or the path of a file."""
    is_path = Path(value).is_absolute() and os.access(value, os.F_OK)
    return is_path or bool(_PLACEHOLDER.fullmatch(value))


def _mask_with_prefixes(secret: str, text: str) -> str:
    prefix = secret[:_PREFIX_LENGTH]
    # The start of a URL, a PEM file or a JSON document is shared with harmless text.
    if not re.fullmatch(r"[\w+/=.-]+", prefix) or prefix.startswith("-"):
        return text.replace(secret, MASK)
    first, *tails = text.replace(secret, MASK).split(prefix)
    rest = secret.removeprefix(prefix)
    tails = [tail.removeprefix(os.path.commonprefix([tail, rest])) for tail in tails]  # noqa: RUF071
    return MASK.join([first, *tails])
