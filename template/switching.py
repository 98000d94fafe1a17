"""Changing a checkout's code and its environment together, so that a kill leaves both old or both new.

It runs before anything else at each start, perhaps in the wrong environment, so it uses only Python's own library.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ENVIRONMENT = ".venv"  # a link into the next, after the first upgrade
ENVIRONMENTS = ".venvs"
BUILT = "template/**/*.so"


class Switch:
    """A note on disk of a switch that has begun. Whoever holds the lock and finds one must `settle` it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folder = root / ENVIRONMENTS / ".switching"
        self._note = self._folder / "note.json"
        self._confirmed = self._folder / "confirmed"

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Two neurons may share a checkout. Raises BlockingIOError if it must not wait."""
        self._folder.parent.mkdir(exist_ok=True)
        with (self._folder.parent / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield

    @property
    def is_unsettled(self) -> bool:
        return self._note.exists()

    def begin(self, was: str, home: Path) -> None:
        """Before the code is changed from the branch or commit `was`, for that of the environment in `home`."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        for path in self._root.glob(BUILT):
            (kept := self._folder / path.relative_to(self._root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, kept)
        (draft := self._note.with_suffix(".partial")).write_text(json.dumps({"was": was, "home": home.name}))
        draft.replace(self._note)

    def confirm(self) -> None:
        """The new code works in its environment."""
        self._confirmed.touch()

    def _finish(self, home: str) -> None:
        link = self._root / ENVIRONMENT
        (new := self._folder / "link").unlink(missing_ok=True)
        new.symlink_to(Path(ENVIRONMENTS, home))
        if link.is_dir() and not link.is_symlink():
            link.rename(self._folder.with_name(f"before-{home}"))
        new.replace(link)

    def _undo(self, was: str) -> None:
        subprocess.run(["git", "checkout", "--quiet", was], cwd=self._root, stdin=subprocess.DEVNULL, check=True)
        for kept in self._folder.glob(BUILT):  # as a new file, since running programs have the old one mapped
            kept.replace(self._root / kept.relative_to(self._folder))

    def settle(self) -> None:
        """Finish it if it was confirmed, or else undo it. Raises OSError, or CalledProcessError."""
        note = json.loads(self._note.read_text())
        if self._confirmed.exists():
            self._finish(note["home"])
        else:
            self._undo(note["was"])
        self._note.unlink()
        shutil.rmtree(self._folder)


def settle_a_killed_upgrade() -> None:
    """If there is one, settle it and start this program again."""
    root = Path(__file__).resolve().parent.parent
    if not (switch := Switch(root)).is_unsettled:
        return
    try:
        with switch.locked(wait=False):
            if switch.is_unsettled:
                print("An upgrade was cut short. Putting the code and its environment in step.", file=sys.stderr)
                switch.settle()
    except BlockingIOError:  # it is still going on, and this may be its own check
        return
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}. See `git status` in {root}, put it right, and start again.")
    python = str(root / ENVIRONMENT / "bin" / "python")
    os.execv(python, [python, *sys.orig_argv[1:]])
