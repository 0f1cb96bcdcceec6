"""Reads and extends the lists in a build file, and leaves all its other bytes alone.

A setting is named by its keys in pyproject.toml, such as `("packages", "find", "include")`.
"""

import configparser
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable


class UnknownBuild(Exception):
    """The build cannot be read, or cannot be told to include the folder. The message says why."""


class BuildFile:
    def __init__(self, content: bytes) -> None:
        self.content, self._newline = content, "\r\n" if b"\r\n" in content else "\n"

    @property
    def _text(self) -> str:
        return self.content.decode(errors="surrogateescape").replace(self._newline, "\n")

    def _write(self, text: str) -> None:
        self.content = text.replace("\n", self._newline).encode(errors="surrogateescape")


class PyProject(BuildFile):
    def get(self, *keys: str) -> Any:
        found: Any = self._parse().unwrap()
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def extend(self, keys: Sequence[str], items: Sequence[str | Mapping[str, Any]]) -> None:
        table = document = self._parse()
        is_new_table = self.get(*keys[:-1]) is None
        for depth, key in enumerate(keys[:-1], 2):
            if key not in table:
                is_inline = isinstance(table, InlineTable)
                table[key] = (
                    tomlkit.inline_table() if is_inline else tomlkit.table(depth < len(keys))
                )
            table = table[key]
        if keys[-1] not in table:
            table[keys[-1]] = []
        for item in items:
            table[keys[-1]].append(item if isinstance(item, str) else _make_inline(item))
        text, last = document.as_string(), table[keys[-1]].as_string()
        self._write(text.replace(f"{last}\n[", f"{last}\n\n[") if is_new_table else text)

    def _parse(self) -> Any:
        try:
            return tomlkit.parse(self._text)
        except TOMLKitError as error:
            raise UnknownBuild(f"pyproject.toml cannot be read: {error}") from None


def _make_inline(values: Mapping[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(values)
    return table


class SetupCfg(BuildFile):
    def get(self, *keys: str) -> Any:
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_string(self._text)
        except configparser.Error as error:
            raise UnknownBuild(f"setup.cfg cannot be read: {error}") from None
        section, option = self._locate(keys)
        if parser.has_section(f"{section}.{option}") and option != "packages":
            return dict(parser[f"{section}.{option}"])
        if (value := parser.get(section, option, fallback=None)) is None:
            return None
        items = [item.strip() for item in re.split(r"[\n,]", value) if item.strip()]
        if option == "package_dir":
            return {k.strip(): v.strip() for k, _, v in (item.partition("=") for item in items)}
        return {"find": {}} if value.strip().startswith("find") and ":" in value else items

    def extend(self, keys: Sequence[str], items: Sequence[str]) -> None:
        (section, option), text = self._locate(keys), self._text.removesuffix("\n") + "\n"
        # A section or a value ends with its last line that is not blank.
        body = re.search(rf"(?m)^\[{re.escape(section)}\].*\n(?:\n*(?:[^[\s]|[ \t]+\S).*\n)*", text)
        if not body:
            return self._write(f"{text}\n[{section}]\n{option} = {', '.join(items)}\n")
        setting = re.compile(rf"(?m)^{re.escape(option)} *[=:].*((?:\s*\n([ \t]+)\S.*)*)")
        if not (found := setting.search(text, *body.span())):
            at, added = body.end(), f"{option} = {', '.join(items)}\n"
        else:
            separator = f"\n{found[2]}" if found[1] else ", "
            at, added = found.end(), "".join(separator + item for item in items)
        return self._write(text[:at] + added + text[at:])

    @staticmethod
    def _locate(keys: Sequence[str]) -> tuple[str, str]:
        *tables, option = (key.replace("-", "_") for key in keys)
        return ".".join(["options", *tables]), option
