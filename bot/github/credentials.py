"""Reads GitHub's address, and a token or a GitHub App's key, from the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import jwt
from github import Auth

from kernelopt.engine.core import redaction
from kernelopt.engine.core.errors import BadInput

NO_CREDENTIALS = "set GITHUB_TOKEN, or KERNELOPT_APP_ID and KERNELOPT_APP_KEY_FILE"

_PUBLIC_SERVER = "https://github.com"


@dataclass(frozen=True)
class Credentials:
    api_url: str
    server_url: str
    auth: Auth.Token | Auth.AppAuth = field(repr=False)


def from_environment(env: Mapping[str, str]) -> Credentials | None:
    """Return None if the environment names neither a token nor an App."""
    auth = _read_app(env) or _read_token(env)
    return Credentials(*_read_urls(env), auth) if auth else None


def require(env: Mapping[str, str]) -> Credentials:
    if credentials := from_environment(env):
        return credentials
    raise BadInput(f"there are no GitHub credentials: {NO_CREDENTIALS}")


def _read_token(env: Mapping[str, str]) -> Auth.Token | None:
    token = env.get("GITHUB_TOKEN", "").strip()
    # An HTTP library would refuse it later, and quote it in its message.
    if not re.fullmatch(r"[!-~]*", token):
        raise BadInput("GITHUB_TOKEN holds a space or a character that no token has")
    return Auth.Token(token) if token else None


def _read_app(env: Mapping[str, str]) -> Auth.AppAuth | None:
    app_id, key_file = env.get("KERNELOPT_APP_ID"), env.get("KERNELOPT_APP_KEY_FILE")
    if not app_id and not key_file:
        return None
    if not app_id or not key_file:
        raise BadInput("a GitHub App needs both KERNELOPT_APP_ID and KERNELOPT_APP_KEY_FILE")
    try:
        key = Path(key_file).read_text()
        app = Auth.AppAuth(app_id, key or "empty")
        app.create_jwt()
    except OSError as error:
        raise BadInput(f"cannot read KERNELOPT_APP_KEY_FILE: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError, jwt.PyJWTError):
        raise BadInput("KERNELOPT_APP_KEY_FILE does not hold an RSA private key in PEM") from None
    redaction.register(key)
    return app


def _read_urls(env: Mapping[str, str]) -> tuple[str, str]:
    """Derive either URL from the other, so that a private server's token stays off github.com."""
    api = env.get("GITHUB_API_URL", "").rstrip("/")
    server = env.get("GITHUB_SERVER_URL", "").rstrip("/")
    if not api:
        server = server or _PUBLIC_SERVER
        # Enterprise Server has its API under a path, and GitHub's own sites on another host.
        is_githubs = server == _PUBLIC_SERVER or server.lower().endswith(".ghe.com")
        api = server.replace("://", "://api.", 1) if is_githubs else f"{server}/api/v3"
    if not server:
        site, has_api_path = re.subn(r"/api/v\d+$", "", api)
        server = site if has_api_path else api.replace("://api.", "://", 1)
    if urlsplit(api).scheme not in ("http", "https") or not urlsplit(api).hostname:
        raise BadInput(f"GitHub's API needs an http or https URL, and {api} is not one")
    return api, server
