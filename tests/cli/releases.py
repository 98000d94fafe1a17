"""A git remote with releases of this very code, and an operator's clone of it."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

from template import __version__
from tests.kit import ROOT

# In place of the real script, which takes minutes: an environment with that source and the tests' own libraries.
SETUP = f"""
set -e
venv=${{WAGGLE_VENV:-.venv}}
"$PYTHON" -m venv --without-pip "$venv"
printf '%s\\n' "$PWD" '{sysconfig.get_path("purelib")}' >"$(echo "$venv"/lib/python*/site-packages)/source.pth"
"""


def git(folder, *words):
    identity = ["-c", "user.name=Tests", "-c", "user.email=tests@localhost"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


class Releases:
    def __init__(self, folder, python):
        self.remote = folder / "remote"
        self.clone = folder / "clone"
        self.python = self.clone / ".venv/bin/python"
        for name in ("template", "neurons", "waggle", "scripts"):
            shutil.copytree(ROOT / name, self.remote / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / ".gitignore", self.remote)
        git(self.remote, "init", "--initial-branch=main")
        self.release(__version__)
        git(folder, "clone", self.remote.as_uri(), "clone")
        subprocess.run(["bash", "scripts/setup.sh"], cwd=self.clone, env={"PYTHON": python}, check=True)

    def release(self, version, tag=None, setup=SETUP, more_code=""):
        source = (ROOT / "template/__init__.py").read_text().replace(__version__, version) + more_code
        Path(self.remote, "template/__init__.py").write_text(source)
        Path(self.remote, "scripts/setup.sh").write_text(setup)
        git(self.remote, "add", "--all")
        git(self.remote, "commit", "--allow-empty", "--message", version)
        git(self.remote, "tag", "--annotate", "--message", version, tag or f"v{version}")

    def waggle(self, *words):
        return subprocess.run([self.python, "-m", "template.cli", *words], capture_output=True, text=True, timeout=600)
