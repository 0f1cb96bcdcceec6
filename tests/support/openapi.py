"""GitHub's own description of its REST API, and its own example payloads."""

import copy
import functools
import json
import re
from dataclasses import dataclass

from jsonschema.validators import extend
from openapi_schema_validator import OAS30Validator

from tests.support.servers import installed

_PACKAGES = "octokit/node_modules/@octokit"
_PLACEHOLDERS = {"string": "", "integer": 1, "number": 1, "boolean": False, "array": []}


@functools.cache
def _spec():
    return json.loads(installed(f"{_PACKAGES}/openapi/generated/api.github.com.json").read_bytes())


@functools.cache
def _payloads():
    index = installed(f"{_PACKAGES}/webhooks-examples/api.github.com/index.json")
    return {event["name"]: event["examples"] for event in json.loads(index.read_bytes())}


def payloads(event, action=None):
    return copy.deepcopy([p for p in _payloads()[event] if action in (None, p.get("action"))])


@dataclass(frozen=True)
class Operation:
    name: str
    description: dict

    def request_faults(self, query, body):
        parameters = map(_follow, self.description.get("parameters", ()))
        schemas = {p["name"]: p["schema"] for p in parameters if p["in"] == "query"}
        faults = [f"unknown query parameter {name}" for name in query.keys() - schemas.keys()]
        for name in query.keys() & schemas.keys():
            is_number = _follow(schemas[name]).get("type") == "integer"
            faults += _faults(schemas[name], int(query[name]) if is_number else query[name])
        schema = _json_schema(self.description.get("requestBody", {}))
        if schema is None:
            faults += ["it takes no body"] if body else []
        else:
            unknown = (body or {}).keys() - schema.get("properties", {}).keys()
            faults += [*_faults(schema, body), *(f"unknown field {name}" for name in unknown)]
        return [f"{self.name}: {fault}" for fault in faults]

    def response_faults(self, status, body):
        if str(status) not in self.description["responses"]:
            return [f"{self.name}: it never answers {status}"]
        schema = _json_schema(self.description["responses"][str(status)])
        return [f"{self.name} answered: {fault}" for fault in _faults(schema or {}, body)]

    def complete(self, status, body):
        """`body`, with a placeholder for each required field that it lacks."""
        schema = _json_schema(self.description["responses"].get(str(status), {}))
        return _complete(schema or {}, body)


def operation(method, path):
    for pattern, template in _routes():
        described = _spec()["paths"][template].get(method.lower())
        if described and pattern.fullmatch(path):
            return Operation(f"{method} {template}", described)
    return None


def request_faults(request):
    """What is wrong with a Flask request, by the spec."""
    found = operation(request.method, request.path)
    if found is None:
        return [f"{request.method} {request.path} is not in GitHub's API"]
    return found.request_faults(request.args.to_dict(), request.get_json(silent=True))


@functools.cache
def _routes():
    # /issues/comments/{id} must be tried before /issues/{number}/{anything}.
    templates = sorted(_spec()["paths"], key=lambda template: template.count("{"))
    return [(re.compile(re.sub(r"\{[^}]+\}", "[^/]+", t)), t) for t in templates]


def _follow(node):
    while "$ref" in node:
        node = functools.reduce(dict.__getitem__, node["$ref"].split("/")[1:], _spec())
    return node


def _json_schema(node):
    schema = _follow(node).get("content", {}).get("application/json", {}).get("schema")
    return schema and _follow(schema)


def _faults(schema, value):
    validator = _Validator({**schema, "components": _spec()["components"]})
    return [f"{error.json_path}: {error.message:.200}" for error in validator.iter_errors(value)]


def _allowing_null(keyword):
    def check(validator, expected, value, schema):
        if value is None and schema.get("nullable"):
            return ()
        return OAS30Validator.VALIDATORS[keyword](validator, expected, value, schema)

    return check


# GitHub writes `nullable` beside these, where OpenAPI 3.0 gives it no effect.
_Validator = extend(OAS30Validator, {k: _allowing_null(k) for k in ("enum", "allOf", "anyOf")})


def _complete(schema, value):
    schema = _follow(schema)
    if isinstance(value, list):
        return [_complete(schema.get("items", {}), item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = schema.get("properties", {})
    required = (name for name in schema.get("required", ()) if name not in value)
    missing = {name: _placeholder(fields.get(name, {})) for name in required}
    return {name: _complete(fields.get(name, {}), v) for name, v in {**missing, **value}.items()}


def _placeholder(schema):
    schema = _follow(schema)
    if schema.get("nullable"):
        return None
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _complete(options[0], _placeholder(options[0]))
    return schema["enum"][0] if "enum" in schema else _PLACEHOLDERS.get(schema.get("type"), {})
