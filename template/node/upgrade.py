"""Moving a git checkout and its environment to a later release. Code comes only from the checkout's own remote."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self, TypeVar

from packaging.version import Version

import template
from template import __version__
from template.errors import EXIT_TO_BE_RESTARTED, Setback, WaggleError
from template.switching import ENVIRONMENT, ENVIRONMENTS, Switch

if TYPE_CHECKING:  # it brings in the SDK, which `waggle upgrade` does without
    from template.node.health import Health

MADE_HERE = ".made-by-waggle-upgrade"  # a file in each environment that a later upgrade may delete
EXTRAS = {"wandb": "wandb", "tensorboard": "tensorboard", "ray": "ray", "eval": "lm_eval"}  # each with its module
CHECK = "import neurons.miner, neurons.validator, template.cli, waggle; print(waggle.__version__)"
GIT_SECONDS = 600
INSTALL_SECONDS = 3600
_RELEASE_TAG = re.compile(r"^[0-9a-f]+\trefs/tags/(v?\d+\.\d+\.\d+)$", re.MULTILINE)
LOOK_SECONDS = 1
URGENT_SECONDS = 60  # between two looks at the remote, while a charter needs a later release
FAILED_TAG = "WAGGLE_FAILED_TAG"  # tells the restarted neuron not to try that one again
T = TypeVar("T")
log = logging.getLogger(__name__)


class Unsound(Setback):
    """A release was installed, and does not work here."""


@dataclass(frozen=True)
class Release:
    """A tag such as v1.2.3."""

    tag: str

    @property
    def version(self) -> Version:
        return Version(self.tag)


def _run(words: list[object], folder: Path, seconds: float, doing: str, **variables: str) -> str:
    """Raises Setback, with the last of what it said. A URL in that may hold a key."""
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"} | variables
    command = list(map(str, words))
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Setback(f"Could not {doing}: {error}.") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").strip().splitlines()[-3:])
        raise Setback(f"Could not {doing}: {re.sub(r'://[^/ ]*@', '://', said)[-600:]}")
    return done.stdout.decode(errors="replace").strip()


class Checkout:
    """`stage` installs a release beside the one in use, and changes nothing else. `switch` then takes it up."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.python = root / ENVIRONMENT / "bin" / "python"
        self._environments = root / ENVIRONMENTS
        self._switch = Switch(root)
        self._extras = ",".join(extra for extra, module in EXTRAS.items() if find_spec(module))
        self._base_python = str(Path(sys.executable).resolve())

    @classmethod
    def of_this_program(cls) -> Self:
        """Raises WaggleError unless it was installed by scripts/setup.sh in a git checkout."""
        root = Path(template.__file__).resolve().parent.parent
        prefix = Path(sys.prefix).resolve()
        if not (root / ".git").exists():
            raise WaggleError(f"{root} is not a git checkout, so it has no releases. Install from a clone.")
        if prefix != (root / ENVIRONMENT).resolve() and prefix.parent != root / ENVIRONMENTS:
            raise WaggleError(
                f"An upgrade replaces {root / ENVIRONMENT}. Make that with scripts/setup.sh, and run from it."
            )
        return cls(root)

    def _git(self, *words: object, doing: str = "use git") -> str:
        return _run(["git", *words], self.root, GIT_SECONDS, doing)

    def _remote(self) -> str:
        remotes = self._git("remote").split()
        if "origin" not in remotes and len(remotes) != 1:
            raise WaggleError(f"{self.root} has no remote named origin. Add it with: git remote add origin URL")
        return "origin" if "origin" in remotes else remotes[0]

    def newer_release(self) -> Release | None:
        """The remote's newest, if it is later than this program. Tags such as v2.0.0rc1 are passed over."""
        listed = self._git("ls-remote", "--tags", "--refs", self._remote(), doing="list the remote's releases")
        newest = max(map(Release, _RELEASE_TAG.findall(listed)), key=lambda release: release.version, default=None)
        return newest if newest and newest.version > Version(template.__version__) else None

    def _home(self, release: Release) -> Path:
        return self._environments / release.tag

    def _is_in_use(self, release: Release) -> bool:
        return (self.root / ENVIRONMENT).resolve() == self._home(release)

    def _is_at(self, release: Release) -> bool:
        if not self._is_in_use(release):
            return False
        return self._git("rev-parse", "HEAD") == self._git("rev-parse", f"refs/tags/{release.tag}^{{commit}}")

    def _check_clean(self) -> None:
        if self._git("status", "--porcelain", "--untracked-files=no"):
            raise WaggleError(f"{self.root} has changes that are not committed. Commit or stash them first.")

    def _install(self, release: Release, source: Path) -> None:
        """By the release's own script. Raises Setback, or Unsound."""
        home = self._home(release)
        script = ["bash", source / "scripts/setup.sh", self._extras]
        _run(script, source, INSTALL_SECONDS, f"install {release.tag}", WAGGLE_VENV=str(home), PYTHON=self._base_python)
        try:
            said = _run([home / "bin/python", "-I", "-c", CHECK], home, GIT_SECONDS, f"start {release.tag}")
        except Setback as error:
            raise Unsound(str(error)) from error
        if said.splitlines()[-1:] != [str(release.version)]:
            raise Unsound(f"The tag {release.tag} holds release {said[-40:]}.")

    def _claim(self, home: Path) -> None:
        if home.exists() and any(home.iterdir()) and not (home / MADE_HERE).exists():
            raise WaggleError(f"The release goes in {home}, which an upgrade did not make. Move that folder away.")
        home.mkdir(exist_ok=True)
        (home / MADE_HERE).touch()

    def stage(self, release: Release) -> None:
        """Raises WaggleError, and then nothing of it is left."""
        with self._switch.locked():
            self._check_clean()
            tag = f"refs/tags/{release.tag}"
            self._git("fetch", "--no-tags", self._remote(), f"+{tag}:{tag}", doing=f"fetch {release.tag}")
            if self._is_in_use(release):  # as when another neuron has taken it up
                return
            self._claim(home := self._home(release))
            with tempfile.TemporaryDirectory(dir=self._environments, prefix=".source-") as source:
                self._git("worktree", "add", "--detach", source, tag)
                try:
                    self._install(release, Path(source))
                except WaggleError:
                    shutil.rmtree(home, ignore_errors=True)
                    raise
                finally:
                    self._git("worktree", "remove", "--force", source)

    def _keep_own_commits(self, release: Release) -> None:
        """The operator's own are not in the release. Any that no branch or tag has are given a branch."""
        if self._git("for-each-ref", "--contains", "HEAD"):
            return
        branch = f"before-{release.tag}-{self._git('rev-parse', '--short', 'HEAD')}"
        self._git("branch", branch)
        log.warning("Your own commits are not part of %s. They are kept on the branch %s.", release.tag, branch)

    def switch(self, release: Release) -> None:
        """It must be staged. Raises WaggleError, and then the checkout and its environment are as they were."""
        with self._switch.locked():
            if self._is_at(release):
                return
            self._check_clean()
            self._keep_own_commits(release)
            kept = {(self.root / ENVIRONMENT).resolve(), self._home(release)}
            was = self._git("branch", "--show-current") or self._git("rev-parse", "HEAD")
            self._switch.begin(was, self._home(release))
            try:
                self._git("checkout", "--detach", f"refs/tags/{release.tag}", doing=f"check out {release.tag}")
                self._install(release, self.root)
                self._switch.confirm()
            finally:
                try:
                    self._switch.settle()
                except subprocess.CalledProcessError as error:
                    raise Setback(f"Could not go back to {was}. See `git status` in {self.root}.") from error
            for marker in self._environments.glob(f"*/{MADE_HERE}"):
                if marker.parent not in kept:
                    shutil.rmtree(marker.parent, ignore_errors=True)


async def _without_delaying_a_stop(work: Callable[[], T]) -> T:
    """Run `work` in a daemon thread. An install takes minutes, and the event loop would wait for its own threads."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - whoever awaits it gets it
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class AutoUpdater:
    """`--neuron.auto_update`: installs a new release while the neuron plays, and takes it up between two rounds.

    A charter only makes it look sooner. What it installs comes from the operator's own remote.
    """

    def __init__(self, checkout: Checkout, seconds: float) -> None:
        self._checkout = checkout
        self._seconds = seconds
        self._failed = {os.environ.get(FAILED_TAG)}
        self._staged: Release | None = None

    def _look(self) -> Release | None:
        """Install and check the newest release, if there is one, and return it."""
        release = None
        try:
            if (release := self._checkout.newer_release()) is None or release.tag in self._failed:
                return None
            log.info("Installing %s beside %s", release.tag, __version__)
            self._checkout.stage(release)
        except (WaggleError, OSError) as error:
            if release is not None and isinstance(error, Unsound):
                self._failed.add(release.tag)
            log.warning("Staying on release %s. %s", __version__, error)
            return None
        return release

    async def _until_the_next_look(self, health: Health) -> None:
        began = time.monotonic()
        while (waited := time.monotonic() - began) < self._seconds:
            if health.needs_an_upgrade and waited >= URGENT_SECONDS:
                return
            await asyncio.sleep(LOOK_SECONDS)

    async def _ready(self, health: Health, round_ended: asyncio.Event) -> None:
        while (release := await _without_delaying_a_stop(self._look)) is None:
            await self._until_the_next_look(health)
        log.info("%s is installed, and takes over when this round ends", release.tag)
        round_ended.clear()
        while not (round_ended.is_set() or health.has_no_run):
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await round_ended.wait()
        self._staged = release

    async def run_until_updated(self, life: Awaitable[None], health: Health, round_ended: asyncio.Event) -> bool:
        """Live, until that ends or a new release can take over. Returns whether one can."""
        tasks = [asyncio.ensure_future(life), asyncio.create_task(self._ready(health, round_ended))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()
        return tasks[0] not in done

    def start_again(self) -> NoReturn:
        """Restart the stopped neuron. It keeps its process ID, so pm2 and systemd see nothing end."""
        assert self._staged is not None
        try:
            self._checkout.switch(self._staged)
            log.info("Starting again as %s", self._staged.tag)
        except (WaggleError, OSError) as error:
            log.warning("Going back to release %s. %s", __version__, error)
            os.environ[FAILED_TAG] = self._staged.tag
        if "TORCHELASTIC_RUN_ID" in os.environ:  # the other ranks have ended, and only torchrun can start them
            sys.exit(EXIT_TO_BE_RESTARTED)
        logging.shutdown()
        sys.stdout.flush()
        python = str(self._checkout.python)
        os.execv(python, [python, *sys.orig_argv[1:]])
