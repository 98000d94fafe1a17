"""Rules for the shape of the source, which keep each thing with one owner."""

import ast

import pytest

from tests.kit import ROOT

SOURCE = sorted(path for package in ("waggle", "neurons", "template") for path in (ROOT / package).rglob("*.py"))
# Objects of libraries that are set up through their fields, by file.
LIBRARY_OBJECTS = {
    "template/averaging/quant.py": {"KERNELS"},
    "template/data/tokenizers.py": {"inner"},
    "template/report/logs.py": {"hivemind"},
    "template/swarm/daemon.py": {"p2p"},
    "template/swarm/link.py": {"reader"},
    "template/training/attention.py": {"ctx"},
    "template/training/compiling.py": {"block"},
    "template/training/fusing.py": {"layer"},
    "template/training/loss.py": {"context"},
    "template/training/model.py": {"config", "loaded"},
    "template/training/ranks.py": {"parameter"},
    "template/workbench/export.py": {"head", "model", "config"},
}


def foreign_fields(source):
    """Each field that is assigned on anything but `self`."""
    stores = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return [ast.unparse(store) for store in stores if ast.unparse(store.value) != "self"]


def joined_assignments(source):
    """Each `a, b = x, y`."""
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assign) and all(isinstance(side, ast.Tuple) for side in (node.targets[0], node.value))
    ]


def classes_without_docstring(source):
    classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    return [node.name for node in classes if not node.name.startswith("_") and not ast.get_docstring(node)]


def test_nothing_sets_another_objects_fields():
    found = [
        f"{name}: {field}"
        for path in SOURCE
        if not (name := str(path.relative_to(ROOT))).startswith("template/compat/")
        for field in foreign_fields(path.read_text())
        if field.partition(".")[0] not in LIBRARY_OBJECTS.get(name, ())
    ]
    assert not found


@pytest.mark.parametrize("rule", [joined_assignments, classes_without_docstring])
def test_the_source_has_no(rule):
    assert not [f"{path.relative_to(ROOT)}: {found}" for path in SOURCE for found in rule(path.read_text())]


def test_the_rules_find_what_they_are_for():
    source = "class A:\n    def f(self, b):\n        self.x, b.y = 1, 2\n        self.b.z += 1"
    assert sorted(foreign_fields(source)) == ["b.y", "self.b.z"]
    assert len(joined_assignments(source)) == 1 and classes_without_docstring(source) == ["A"]
