"""An import hook that serves what `places.py` and `members.py` list. It touches no other module."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from template.compat.members import MEMBERS
from template.compat.places import MODULES, NAMES


class _Moved(Loader):
    """Gives today's module under its old name."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


def _old_name(module: ModuleType, name: str) -> Any:
    """It is imported only when it is asked for."""
    old = NAMES[module.__name__]
    if name == "__all__":  # for `import *`
        return [*(each for each in vars(module) if not each.startswith("_")), *old]
    if name not in old:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(old[name])


class _Completing(SourceFileLoader):
    """Loads a live module, and then adds what it had in 0.1.0."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if module.__name__ in NAMES:
            vars(module)["__getattr__"] = partial(_old_name, module)
        for owner, members in MEMBERS.get(module.__name__, {}).items():
            for name, member in members.items():
                setattr(getattr(module, owner), name, member)


class _Finder(MetaPathFinder):
    """Picks one of those loaders for each module that is listed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _Moved())
        if name in NAMES or name in MEMBERS:
            spec = PathFinder.find_spec(name, path, target)
            if spec is not None and spec.origin is not None:
                spec.loader = _Completing(name, spec.origin)
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
