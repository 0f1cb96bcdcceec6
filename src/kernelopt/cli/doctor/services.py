"""Checks of GitHub and the LLM endpoint. Each makes one read, and only if it is configured."""

from collections.abc import Mapping
from http import HTTPStatus

import requests

from kernelopt.bot.github import credentials
from kernelopt.cli.doctor.finding import Finding
from kernelopt.engine.core.errors import BadInput

_TIMEOUT_S = 10


def github(env: Mapping[str, str]) -> Finding:
    try:
        found = credentials.from_environment(env)
    except BadInput as error:
        return Finding("github", "failed", str(error), "correct that variable")
    if found is None:
        detail = "no credentials, so nothing can be published from here"
        return Finding("github", "warning", detail, credentials.NO_CREDENTIALS)
    is_app = found.auth.token_type == "Bearer"
    answer = _get(f"{found.api_url}/{'app' if is_app else 'user'}", found.auth.token)
    # A workflow's token stands for no user, so it is known but forbidden there.
    if answer in (HTTPStatus.OK, HTTPStatus.FORBIDDEN):
        return Finding("github", "ok", f"{found.api_url} knows these credentials")
    if answer == HTTPStatus.UNAUTHORIZED:
        fix = "check the App's id and key" if is_app else "put a new token in GITHUB_TOKEN"
        return Finding("github", "failed", f"{found.api_url} refuses these credentials", fix)
    detail = f"{found.api_url} gave {answer}"
    return Finding("github", "failed", detail, "check GITHUB_API_URL and the network")


def llm(env: Mapping[str, str]) -> Finding:
    key, url = env.get("OPENAI_API_KEY", "").strip(), env.get("OPENAI_BASE_URL")
    if not key and not url:
        return Finding("llm", "ok", "not configured; the search needs none")
    answer = _get(f"{(url or 'https://api.openai.com/v1').rstrip('/')}/models", key)
    if answer == HTTPStatus.OK:
        return Finding("llm", "ok", "the endpoint lists its models")
    refused = answer in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    fix = "check OPENAI_API_KEY" if refused else "check OPENAI_BASE_URL, which often ends in /v1"
    return Finding("llm", "warning", f"the endpoint gave {answer}", fix)


def _get(url: str, token: str) -> int | str:
    """The status, or the kind of failure. Never its text, which may quote the token."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        return requests.get(url, headers=headers, timeout=_TIMEOUT_S).status_code
    except (requests.RequestException, UnicodeError) as error:
        return f"no answer ({type(error).__name__})"
