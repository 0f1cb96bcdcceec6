"""A real git repository that a test builds commit by commit."""

import os
import subprocess
from pathlib import Path

from kernelopt.bot.git.repository import Repository

KERNELBENCH = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return (x * 2).relu() + 1

def get_inputs():
    return [torch.randn(4, 8)]

def get_init_inputs():
    return []
"""

FACTORY = """\
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return (x * 2).relu() + 1

def build():
    return Net(), [torch.randn(4, 8)]
"""

CONFIG = ".github/kernelopt.yml"


class LocalRepo:
    def __init__(self, path: Path):
        self.path = path
        self.repository = Repository(path)
        path.mkdir(parents=True)
        self.git("init", "--initial-branch=main")

    def git(self, *arguments, stdin=None):
        identity = ("-c", "user.name=Author", "-c", "user.email=author@example.com")
        return subprocess.run(
            ["git", *identity, *arguments],
            cwd=self.path,
            env={**os.environ, "GIT_CONFIG_GLOBAL": os.devnull},
            input=stdin,
            capture_output=True,
            text=True,
            check=True,
        ).stdout.strip()

    def write(self, files):
        """Text or bytes by path. None removes the file."""
        for name, content in files.items():
            file = self.path / name
            if content is None:
                file.unlink()
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content if isinstance(content, bytes) else content.encode())

    def commit(self, files):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Change")
        return self.git("rev-parse", "HEAD")

    def change(self, before, after):
        """`before` on main, and `after` on top of it on the branch `feature`."""
        base = self.commit(before)
        self.git("switch", "--create", "feature")
        return base, self.commit(after)
