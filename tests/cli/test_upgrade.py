"""`waggle upgrade`, from a real git remote."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from template import __version__
from template.node import upgrade
from template.node.charter import TooOld
from template.node.health import Cause, Health
from template.node.upgrade import AutoUpdater, Release
from template.switching import Switch
from tests.cli.releases import SETUP, Releases, git
from tests.kit import succeeded

# So that a check starts in an instant.
NO_NEURONS = "\nimport sys\nsys.modules.update(dict.fromkeys(['neurons.miner', 'neurons.validator'], sys))\n"


@pytest.fixture
def releases(tmp_path):
    return Releases(tmp_path, sys.executable)


@pytest.mark.long
def test_it_takes_the_newest_release_of_the_remote_and_keeps_one_environment_before(releases):
    git(releases.clone, "tag", "v50.0.0")
    assert "no later release" in succeeded(releases.waggle("upgrade"))
    releases.release("7.10.0", more_code=NO_NEURONS)
    releases.release("7.9.0")
    releases.release("8.0.0rc1")
    assert "has v7.10.0" in succeeded(releases.waggle("upgrade", "--check"))
    assert "Upgraded to v7.10.0" in succeeded(releases.waggle("upgrade"))
    assert succeeded(releases.waggle("--version")) == "waggle 7.10.0\n"
    assert git(releases.clone, "describe") == "v7.10.0\n" and not git(releases.clone, "status", "--porcelain")
    (releases.clone / ".venvs/mine").mkdir()
    for version in ("8.0.0", "9.0.0"):
        releases.release(version, more_code=NO_NEURONS)
        succeeded(releases.waggle("upgrade"))
    left = {path.name for path in (releases.clone / ".venvs").iterdir() if path.is_dir()}
    assert left == {"mine", "before-v7.10.0", "v8.0.0", "v9.0.0"}


def test_the_operators_own_commit_and_folders_are_kept(releases):
    releases.release("7.0.0", more_code=NO_NEURONS)
    git(releases.clone, "checkout", "--detach")
    git(releases.clone, "commit", "--allow-empty", "--message", "mine")
    commit = git(releases.clone, "rev-parse", "HEAD").strip()
    (own := releases.clone / ".venvs/first/file").parent.mkdir(parents=True)
    own.touch()
    done = releases.waggle("upgrade")
    assert "Upgraded to v7.0.0" in succeeded(done) and own.exists()
    assert git(releases.clone, "branch", "--contains", commit).strip() in done.stderr.rstrip(".\n").split()


# It kills the upgrade itself, from the release's code, once that runs in the checkout.
KILLING = """
import os
if os.path.isdir(os.path.join(__path__[0], "../.git")) and not os.path.exists(mark := __path__[0] + "/../../killed"):
    open(mark, "w").close()
    os.kill(os.getppid(), 9)
"""


@pytest.mark.parametrize(("confirmed", "version"), [(False, __version__), (True, "7.0.0")], ids=["undone", "finished"])
def test_the_next_start_settles_an_upgrade_that_was_killed(releases, confirmed, version):
    releases.release("7.0.0", more_code=NO_NEURONS + KILLING)
    assert releases.waggle("upgrade").returncode == -9
    assert git(releases.clone, "describe") == "v7.0.0\n" and not (releases.clone / ".venv").is_symlink()
    if confirmed:
        Switch(releases.clone).confirm()
    assert succeeded(releases.waggle("--version")) == f"waggle {version}\n"
    assert (releases.clone / ".venv").is_symlink() == confirmed and not Switch(releases.clone).is_unsettled
    succeeded(releases.waggle("upgrade"))
    assert succeeded(releases.waggle("--version")) == "waggle 7.0.0\n"


@pytest.mark.parametrize(
    ("release", "cause"),
    [
        ({"setup": "echo No room >&2; exit 1"}, "install v7.0.0: No room"),
        ({"more_code": "import missing_library"}, "missing_library"),
        ({"tag": "v7.0.1", "more_code": NO_NEURONS}, "holds release 7.0.0"),
        ({"setup": SETUP + "[ ! -d .git ]", "more_code": NO_NEURONS}, "install v7.0.0"),
    ],
    ids=["install", "start", "wrong tag", "only in the checkout"],
)
def test_a_release_that_fails_leaves_the_old_one_working(releases, release, cause):
    releases.release("7.0.0", **release)
    done = releases.waggle("upgrade")
    assert done.returncode == 1 and cause in done.stderr and f"stays at {__version__}" in done.stderr
    assert succeeded(releases.waggle("--version")) == f"waggle {__version__}\n"
    assert git(releases.clone, "status", "--short", "--branch").startswith("## main")
    assert len(git(releases.clone, "worktree", "list").splitlines()) == 1


def test_the_operators_own_changes_are_never_lost(releases):
    releases.release("7.0.0")
    Path(releases.clone, "neurons/miner.py").write_text("# mine")
    done = releases.waggle("upgrade")
    assert done.returncode == 78 and "Commit or stash" in done.stderr
    assert Path(releases.clone, "neurons/miner.py").read_text() == "# mine"


async def test_a_charter_that_needs_a_release_makes_a_neuron_look_and_it_waits_for_the_rounds_end(monkeypatch):
    monkeypatch.setattr(upgrade, "URGENT_SECONDS", 0)
    monkeypatch.setattr(upgrade, "LOOK_SECONDS", 0.01)
    offered = iter([None, Release("v7.0.0")])
    staged = []
    checkout = SimpleNamespace(newer_release=offered.__next__, stage=staged.append)
    health = Health(lambda *_: None)
    round_ended = asyncio.Event()
    ends = []

    async def life():
        with health.reporting(Cause.FOLLOWING, "follow"):
            raise TooOld("Upgrade.")
        while not staged:
            await asyncio.sleep(0.01)
        while True:
            await asyncio.sleep(0.2)
            ends.append(round_ended.set())

    async with asyncio.timeout(60):
        assert await AutoUpdater(checkout, 10**6).run_until_updated(life(), health, round_ended) and ends
