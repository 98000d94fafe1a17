"""A program that was written against a release keeps working. Never change the lists in tests/stored/interfaces."""

import importlib
import json

import pytest

from tests import interface
from tests.kit import ROOT

LISTS = sorted((ROOT / "tests/stored/interfaces").glob("*.json"))


@pytest.fixture(params=LISTS, ids=[path.stem for path in LISTS])
def release(request):
    return json.loads(request.param.read_text())


def broken(module, name, description):
    owner, _, member = name.partition(".")
    if not hasattr(module, owner):
        return "is gone"
    value = getattr(module, owner)
    if member and not (hasattr(value, member) or member in interface.members_of(value)):
        return "is gone"
    value = getattr(value, member, None) if member else value
    if not interface.takes_the_same_arguments(value, description):
        return f"took {description}, and takes {interface.described(value)}"
    return None


def test_every_name_is_where_it_was_and_takes_the_same_arguments(release):
    faults = [
        f"{module}.{name} {fault}"
        for module, names in release["names"].items()
        for name, description in names.items()
        if (fault := broken(importlib.import_module(module), name, description))
    ]
    assert release["names"] and not faults, "\n".join(faults)


@pytest.mark.parametrize("kind", ["flags", "variables"])
def test_every_flag_and_variable_is_still_taken(release, kind):
    now = getattr(interface, kind)()
    gone = [(owner, name) for owner, names in release[kind].items() for name in names if name not in now.get(owner, ())]
    assert release[kind] and not gone


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, *, c: 0, True),
        (lambda a, b=1, c=2, d=3: 0, True),
        (lambda b, a=1, *, c: 0, False),
        (lambda a, b, *, c: 0, False),
        (lambda a, b=1, *, c, d: 0, False),
        (lambda a, new=0, b=1, *, c: 0, False),
        (lambda a, *, b=1, c: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_the_check_tells_a_wider_signature_from_a_broken_one(function, fits):
    assert interface.takes_the_same_arguments(function, "(a, b=..., *, c)") is fits
