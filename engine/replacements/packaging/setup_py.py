"""Reads and extends the arguments of `setup()`, without running the file."""

import ast
import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from kernelopt.engine.replacements.packaging.files import BuildFile, UnknownBuild

MAX_LINE_LENGTH = 88
COMPUTED: Any = object()  # the value of a setting that only running the file would tell


class SetupPy(BuildFile):
    def get(self, *keys: str) -> Any:
        node, missing = self._descend(keys)
        if missing:
            return None if _list_children(node) is not None else COMPUTED
        if _list_children(node) is not None and isinstance(node, ast.Call):
            return {"find": {}}
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return COMPUTED

    def extend(self, keys: Sequence[str], items: Sequence[str]) -> None:
        node, missing = self._descend(keys)
        if not missing and isinstance(node, ast.List | ast.Tuple):
            return self._append(node, [*map(json.dumps, items)])
        if not missing or _list_children(node) is None or not hasattr(node, "lineno"):
            raise UnknownBuild(f"setup.py computes its {keys[0].replace('-', '_')}")
        names = ["" if key == "*" else key.replace("-", "_") for key in missing]
        value = json.dumps(list(items))
        if len(value) > MAX_LINE_LENGTH - 20:
            value = "[\n{}]".format("".join(f"    {json.dumps(item)},\n" for item in items))
        if len(names) > 1:
            value = "{\n" + textwrap.indent(f'"{names[1]}": {value},\n', "    ") + "}"
        is_call = isinstance(node, ast.Call)
        return self._append(node, [f"{names[0]}={value}" if is_call else f'"{names[0]}": {value}'])

    def _descend(self, keys: Sequence[str]) -> tuple[ast.expr, Sequence[str]]:
        """Return the deepest node that the keys lead to, and the keys that are left."""
        try:
            tree = ast.parse(self.content)
        except (SyntaxError, ValueError) as error:
            raise UnknownBuild(f"setup.py cannot be read: {error}") from None
        calls = [it for it in ast.walk(tree) if _name_callee(it) == "setup"]
        if len(calls) > 1:
            raise UnknownBuild("setup.py calls setup() more than once")
        node: Any = calls[0] if calls else ast.Dict([], [])
        for at, key in enumerate(keys):
            children, name = _list_children(node) or {}, "" if key == "*" else key.replace("-", "_")
            if key == "find" and _list_children(node) is not None and isinstance(node, ast.Call):
                continue
            if name not in children:
                return node, keys[at:]
            node = children[name]
        return node, ()

    def _append(self, node: Any, added: Sequence[str]) -> None:
        """Add items to a call, a list or a dict, laid out as black would."""
        lines = self.content.splitlines(keepends=True)
        start = len(b"".join(lines[: node.lineno - 1])) + node.col_offset
        end = len(b"".join(lines[: node.end_lineno - 1])) + node.end_col_offset
        old = self.content[start:end].decode(errors="surrogateescape").replace("\r\n", "\n")
        first = lines[node.lineno - 1].decode(errors="replace").rstrip()
        indent, separator = first[: -len(first.lstrip())], ", " * bool(_list_items(node, old))
        inline = old[:-1].rstrip(", ") + separator + ", ".join(added) + old[-1]
        rows = "".join(f"\n{item},".replace("\n", f"\n{indent}    ") for item in added)
        if "\n" not in inline and len(first) - len(old) + len(inline) <= MAX_LINE_LENGTH:
            new = inline
        elif closing := re.search(r",( *#.*)?((?:\n *#.*)*)(\s*\n[ \t]*.)\Z", old):
            new = old[: closing.start(3)] + rows + closing[3]
        else:
            kept = "".join(f"\n{indent}    {item}," for item in _list_items(node, old))
            opening = re.match(r"[\w.]*.", old)
            if not opening or "#" in old or old[-1] not in ")]}":
                raise UnknownBuild("setup.py has a layout that cannot be extended")
            new = f"{opening[0]}{kept}{rows}\n{indent}{old[-1]}"
        text = new.replace("\n", self._newline).encode(errors="surrogateescape")
        self.content = self.content[:start] + text + self.content[end:]


def _name_callee(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _list_children(node: ast.expr) -> dict[str, ast.expr] | None:
    """Return the arguments or the items by their names, or None if those are not all known."""
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return {ast.literal_eval(k or ""): v for k, v in zip(node.keys, node.values, strict=True)}
    if not isinstance(node, ast.Call) or not all(keyword.arg for keyword in node.keywords):
        return None
    if _name_callee(node) not in ("setup", "find_packages", "find_namespace_packages"):
        return None
    named = {str(keyword.arg): keyword.value for keyword in node.keywords}
    return dict(zip(("where", "exclude", "include"), node.args, strict=False)) | named


def _list_items(node: ast.expr, text: str) -> list[str]:
    """Return the text of each item of a call, a list or a dict, whose own text is given."""
    parsed: Any = ast.parse(f"({text})", mode="eval").body

    def quote(part: ast.AST) -> str:
        return ast.get_source_segment(f"({text})", part) or ""

    if isinstance(node, ast.Dict):
        return [f"{quote(k)}: {quote(v)}" for k, v in zip(parsed.keys, parsed.values, strict=True)]
    parts = [*parsed.args, *parsed.keywords] if isinstance(node, ast.Call) else parsed.elts
    return [*map(quote, parts)]
