"""`kernelopt schema` prints the JSON Schema of the config file, for editors."""

import argparse
import json

from kernelopt.engine.config.models import build_json_schema


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "To save it: kernelopt schema > .github/kernelopt.schema.json"


def run(args: argparse.Namespace) -> int:
    print(json.dumps(build_json_schema(), indent=2))
    return 0
