import re
from contextlib import suppress
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from template.errors import WaggleError
from template.spec import SHIPPED, Section, Spec, load_spec
from tests.kit import ROOT, TINY_SPEC


def load(tmp_path, content):
    (tmp_path / "run.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_spec(str(tmp_path / "run.toml"))


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_every_shipped_spec_parses(path):
    assert load_spec(path.stem).name == path.stem


def test_an_ordinary_file_reads_as_the_clean_one(tmp_path, spec):
    messy = TINY_SPEC.replace("[inner]", "\n\n[Inner]").replace("lr =", "LR =").replace("llama", "Llama")
    assert load(tmp_path, "\ufeff" + messy.replace("\n", "\r\n")) == spec


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps = 12", "stpes = 12", "inner: there is no field 'stpes'. Did you mean steps"),
        ("steps = 12", "steps = 0", "inner.steps"),
        ("num_hidden_layers = 2", "num_hidden_layers = 1000000", "at most 1024 layers"),
        ("lr = 8e-3", "lr = nan", "inner.lr"),
        ("max_batch = 16", "max_batch = 4", "Raise max_batch"),
        ("part_size = 8192", "update = { bits = 3 }", "no 3-bit form"),
        ("[outer]", "[timing]\ntrain = 7200\n[outer]", "over a day"),
        ("[outer]", "[outer", "line 15"),
        ("rounds = 8", "rounds = " + "[" * 5000, "not valid TOML"),
        ("rounds = 8", "#" * 70_000, "64 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_spec_is_refused_with_its_cause(tmp_path, old, new, message):
    with pytest.raises(WaggleError, match=message):
        load(tmp_path, TINY_SPEC.replace(old, new))


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(WaggleError, match="Did you mean demo"):
        load_spec("dmeo")


@given(st.integers(0, len(TINY_SPEC)), st.binary(max_size=6))
def test_a_damaged_spec_loads_or_is_refused(tmp_path, at, junk):
    with suppress(WaggleError):
        assert load(tmp_path, TINY_SPEC.encode()[:at] + junk + TINY_SPEC.encode()[at:]).inner.steps > 0


def test_a_data_path_is_relative_to_the_spec(tmp_path):
    assert load(tmp_path, TINY_SPEC + '[data]\npath = "shards"').data.path == str(tmp_path / "shards")


def field_names(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        yield from field_names(inner[0], f"{prefix}{name}.") if inner else [prefix + name]


def test_the_docs_list_every_field_and_no_other():
    cells = re.findall(r"^\| (`[^|]+`) \|", (ROOT / "docs/spec.md").read_text().partition("## Shipped")[0], re.M)
    assert {name for cell in cells for name in re.findall(r"`([^`]+)`", cell)} == set(field_names(Spec))
