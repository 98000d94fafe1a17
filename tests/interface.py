"""A release's interface as a list: its names with their arguments, its commands' flags, and its variables.

To write the list of a new release:  python -m tests.interface waggle > tests/stored/interfaces/VERSION.json
That of 0.1.0 is of `template` and `neurons`, since that release marked nothing there as private.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import sys
import textwrap
from functools import cache
from inspect import Parameter
from unittest.mock import patch

import typer

OWN = ("template", "neurons", "waggle")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def _defined_in(module):
    """The names that the module's own statements bind, or its `__all__`."""
    if vars(module).get("__all__"):
        return list(module.__all__)
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names += [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        elif isinstance(node, ast.ImportFrom):
            names += [alias.name for alias in node.names if alias.asname == alias.name]
    return [name for name in names if not name.startswith("_") and hasattr(module, name)]


@cache
def members_of(cls):
    """Its methods and fields, those that its methods assign, and those of its bases in this project."""
    names = set()
    for base in (base for base in cls.__mro__ if base.__module__.partition(".")[0] in OWN):
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                names.add(node.name)
            else:
                names |= {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        assigned = (n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
        names |= {n.attr for n in assigned if ast.unparse(n.value) == "self"}
    return sorted(name for name in names if not name.startswith("_"))


def _signature(value):
    """None for what cannot be called, or whose arguments are not this project's to keep."""
    if str(getattr(value, "__module__", "")).partition(".")[0] not in OWN or not callable(value):
        return None
    try:
        return inspect.signature(value)
    except ValueError:  # an exception with no __init__ of its own
        return None


def described(value):
    """As in `async (a, b=..., *, c)`, or empty."""
    if (signature := _signature(value)) is None:
        return ""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in signature.parameters.values()
    ]
    return "async " * inspect.iscoroutinefunction(value) + str(inspect.Signature(bare)).replace("Ellipsis", "...")


def takes_the_same_arguments(value, description):
    """Whether every call that fitted `description` still fits, with each argument in the same place."""
    if not description:
        return True
    if not callable(value) or description.startswith("async ") != inspect.iscoroutinefunction(value):
        return False
    then = list(inspect.signature(eval(f"lambda {description.removeprefix('async ')[1:-1]}: 0")).parameters.values())
    now = inspect.signature(value).parameters
    in_order = [p.name for p in then if p.kind in POSITIONAL]
    if [p.name for p in now.values() if p.kind in POSITIONAL][: len(in_order)] != in_order:
        return False
    widened = (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    if not all(p.name in now and (now[p.name].kind is p.kind or (p.kind, now[p.name].kind) == widened) for p in then):
        return False
    needed = {name for name, p in now.items() if p.default is p.empty and p.kind in (*POSITIONAL, p.KEYWORD_ONLY)}
    return needed <= {p.name for p in then if p.default is p.empty}


def _names(module):
    found = {}
    for name in _defined_in(module):
        value = getattr(module, name)
        found[name] = described(value)
        if inspect.isclass(value):
            found |= {f"{name}.{member}": described(getattr(value, member, None)) for member in members_of(value)}
    return found


def _modules(package):
    yield (root := importlib.import_module(package))
    for found in pkgutil.walk_packages(root.__path__, f"{package}."):
        if not any(word.startswith("_") or word == "kernels" for word in found.name.split(".")):  # which is C
            yield importlib.import_module(found.name)


def _flags(command, words):
    yield words, sorted(flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from _flags(inner, f"{words} {name}")


def flags():
    """By command."""
    from template.cli import app
    from template.settings import Settings

    with patch.object(typer.Typer, "__call__"):
        benchmarks = importlib.import_module("benchmarks.__main__").app
    found = dict(_flags(typer.main.get_command(app), "waggle"))
    found |= _flags(typer.main.get_command(benchmarks), "python -m benchmarks")
    return found | {"a neuron": sorted(flag for names in Settings.names("flags").values() for flag in names)}


def variables():
    """By the setting that each one sets."""
    from template.settings import Settings

    return {setting: list(names) for setting, names in Settings.names("variables").items()}


if __name__ == "__main__":
    names = {module.__name__: _names(module) for package in sys.argv[1:] for module in _modules(package)}
    print(json.dumps({"version": 1, "names": names, "flags": flags(), "variables": variables()}, indent=1))
