"""The same records give the same data in any kind of file, and a file that is not understood is refused."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from contextlib import suppress
from unittest import mock

import pyarrow
import pyarrow.feather
import pytest
from hypothesis import given
from hypothesis import strategies as st

from template.data.prepare import json_lists
from template.data.prepare.records import BadRecord
from template.data.prepare.tables import Table
from template.errors import WaggleError
from tests.data.kit import all_rows, jsonl, parquet, prepared

RECORDS = [{"question": f'Say "é {n}", then;\nstop', "answer": f" {n}\t{n}"} for n in range(40)]
JSONL = jsonl(RECORDS).encode()
QA = {"template": "{question}", "answer": "answer"}


def table(delimiter=",", **dialect):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, **dialect)
    writer.writerows([list(RECORDS[0]), *(record.values() for record in RECORDS)])
    return text.getvalue()


def arrow(opener):
    rows = pyarrow.Table.from_pylist(RECORDS)
    with opener(buffer := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows, max_chunksize=7)
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.jsonl"))
    return buffer.getvalue()


def packed(data, codec):
    return pyarrow.compress(data, codec, asbytes=True)


FORMS = {
    "in.csv": table(),
    "excel.CSV": "\ufeff" + table(";").replace("question;answer", "Question;Answer;;") + ";;\r\n\r\n",
    "named.csv": "sep=|\r\n" + table("|", quoting=csv.QUOTE_ALL),
    "joined.csv": table().replace('"Say ""é 20', 'question,answer\r\n"Say ""é 20'),
    "titled.csv": "Questions, of March\r\n;\r\n\r\n" + table(";"),
    "titled.tsv": "Questions\t\n\t\n" + table("\t"),
    "pandas.json": json.dumps([record | {"unused": float("nan"), "label": True} for record in RECORDS]),
    "in.tsv": table("\t", lineterminator="\n"),
    "typed.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "commas.tsv": table(),
    "in.csv.gz": gzip.compress(table().encode()),
    "in.jsonl.bz2": bz2.compress(JSONL),
    "in.jsonl.xz": lzma.compress(JSONL),
    "in.jsonl.zst": packed(JSONL[:500], "zstd") + packed(JSONL[500:], "zstd"),
    "in.jsonl.lz4": packed(JSONL, "lz4"),
    "in.jsonl.br": packed(JSONL, "brotli"),
    "in.parquet.zst": packed(parquet(RECORDS), "zstd"),
    "in.arrow": arrow(pyarrow.ipc.new_stream),
    "in.feather": arrow(pyarrow.ipc.new_file),
    "in.zip": zipped({"b.parquet": parquet(RECORDS[9:]), "a.jsonl": jsonl(RECORDS[:9]), "__MACOSX/._a.jsonl": "x"}),
}


@pytest.fixture
def clean():
    return prepared({"in.jsonl": JSONL}, **QA)[0].index.digest


@pytest.mark.parametrize("name", FORMS)
def test_the_same_records_give_the_same_digest(clean, name):
    assert prepared({name: FORMS[name]}, **QA)[0].index.digest == clean


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_format_and_an_encoding_can_be_named(clean, encoding):
    found, _ = prepared({"in.txt": table("\t").encode(encoding)}, format="TSV", encoding=encoding, **QA)
    assert found.index.digest == clean


def test_a_saved_dataset_is_read_without_its_papers(clean):
    papers = {"dataset_info.json": "{}", "state.json": "{}", "README.md": "# A set"}
    found, counts = prepared({"data-00000-of-00001.arrow": FORMS["in.arrow"], **papers}, **QA)
    assert found.index.digest == clean and counts.left_out == {"files that hold no records": 1}
    assert prepared({"in.jsonl": jsonl([{"text": "a" * 300}]), "README.md": "# A set"})[1].records == 1
    assert prepared({"dataset_dict.json": "{}", "train/data.arrow": FORMS["in.arrow"]}, **QA)[0].index.digest == clean


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", table(), r"line 2: .*\['question', 'answer'\] in --template"),
        ("in.txt", JSONL, "holds JSON records; pass --format jsonl"),
        ("in", json.dumps(RECORDS, indent=1), "pass --format json,"),
        ("in.txt", "a\tb\n1\t2\n3\t4\n5\t6\n", "looks like a table"),
        ("in.jsonl", gzip.compress(JSONL), r"compressed; add \.gz"),
        ("in.data", packed(JSONL, "zstd"), r"compressed; add \.zst"),
        ("in.bin", parquet(RECORDS), "it is Parquet"),
        ("in.parquet", "version https://git-lfs.example/spec\n", "Git LFS pointer"),
        ("in.arrow", parquet(RECORDS), "it is Parquet"),
        ("in.xlsx", zipped({"[Content_Types].xml": "", "_rels/.rels": "", "xl/workbook.xml": ""}), "spreadsheet"),
        ("in.tar.gz", gzip.compress(tarred()), "tar archive"),
        ("in.pdf", "%PDF-1.4\n" + "text " * 100, "PDF"),
        ("in.csv", "text\nabc".encode("utf-16"), "--encoding utf-16"),
        ("in.csv", "text\ncafé".encode("cp1252"), "line 2: it is not UTF-8.*--encoding"),
        ("in.csv", "text,Text\na,b", "two columns are named 'text'"),
        ("in.csv", "text\na,b", "line 2: it has 2 cells"),
        ("in.tsv", 'prompt\tcompletion\na\tb\n"Open\tc\nd\te\n3"\tf\n', "line 3: a quote here joins 3 lines"),
        ("in.tsv", 'prompt\tcompletion\na\t"b\n\nc\t3"\n', "line 2: a quote here joins"),
        ("in.csv", "prompt,completion,label\na,b,1\nc,d,0\n", "line 3: its 'label' is 0, which may be"),
        ("in.json", '[{"text": "a"}, {"text": nan}]', "record 2: it is not JSON"),
        ("in.csv", 'text\n"a\nb', "line 2: a quote here is not closed"),
        ("in.jsonl.zst", packed(jsonl([{"text": "abc"}] * 99).encode(), "zstd")[:-5], "(?i)truncated"),
        ("in.txt.xz", lzma.compress(b"abc" * 999)[:-9], r"in\.txt\.xz.*ended before"),
        ("in.zip", zipped({"a.txt": "abc"})[:-9], "not a whole zip"),
    ],
    ids=lambda value: value if len(value) < 14 else "",
)
def test_a_file_is_refused_by_its_real_cause(name, content, cause):
    with pytest.raises(WaggleError, match=cause):
        prepared({name: content}, name)


def test_records_can_be_trained_on_as_text_when_that_is_asked_for():
    assert prepared({"in.jsonl": JSONL}, format="text")[1].tokens == len(JSONL) + 1


@given(st.lists(st.tuples(st.text(), st.text()), max_size=6), st.sampled_from(",;\t|"))
def test_whatever_a_spreadsheet_writes_reads_back(rows, delimiter):
    rows = [("x" + one, other) for one, other in rows]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("a", "b"), *rows])
    lines = iter(io.StringIO(text.getvalue(), newline=""))
    assert list(Table(lines, lambda header: "a" in header, tabs=False).records()) == [
        {"a": one, "b": other} for one, other in rows
    ]


@given(st.sampled_from(["in.csv", "in.jsonl.zst", "in.zip", "in.jsonl.xz"]), st.integers(0, 200), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused(name, at, junk):
    whole = FORMS[name] if isinstance(FORMS[name], bytes) else FORMS[name].encode()
    with suppress(WaggleError):
        assert prepared({name: whole[:at] + junk + whole[at:]}, **QA)[1].records >= 39


def trained(dataset):
    return sorted(bytes(row.tokens[row.flags == 1][:-1].tolist()).decode() for row in all_rows(dataset))


def test_null_is_empty_text_and_a_missing_key_is_an_error():
    records = [{"do": "Add.", "input": "2, 3", "output": "5"}, {"do": "Name one.", "input": None, "output": "Pear."}]
    flags = {"template": "{do} {input}", "answer": "output"}
    found, _ = prepared({"in.jsonl": jsonl(records)}, **flags)
    assert found.index == prepared({"in.csv": 'do,input,output\nAdd.,"2, 3",5\nName one.,,Pear.'}, **flags)[0].index
    with pytest.raises(WaggleError, match=r"line 3: .* 'input'"):
        prepared({"in.jsonl": jsonl([*records, {"do": "x", "output": "y"}])}, **flags)


def test_a_completion_is_trained_with_no_flags():
    records = [{"prompt": f"The capital of {land} is", "completion": f" {town}."} for land, town in ("NO", "SE")]
    assert trained(prepared({"in.jsonl": jsonl(records)})[0]) == [" E.", " O."]


def test_much_that_is_dropped_or_cut_gets_a_warning_whose_cure_works():
    records = jsonl({"prompt": "p" * (10 * n + 5), "completion": "c" * 50} for n in range(40))
    counts = prepared({"in.jsonl": records})[1]
    assert (counts.dropped, counts.truncated) == (27, 5)
    assert "27 were dropped and 5 cut" in counts.warnings[0] and "--max-length 512" in counts.warnings[0]
    assert prepared({"in.jsonl": records}, max_length=512)[1].warnings == []


RATED = [("2 + 2 =", " 4", True), ("2 + 3 =", " 7", False), ("2 + 4 =", " 6", True), ("2 + 5 =", " ", True)]


@pytest.mark.parametrize(
    "files",
    [
        {"in.jsonl": jsonl(dict(zip(("prompt", "completion", "label"), each, strict=True)) for each in RATED)},
        {"in.csv": "Prompt;Completion;Label\n" + "".join(f"{p};{c};{str(good).upper()}\n" for p, c, good in RATED)},
    ],
    ids=["jsonl", "csv"],
)
@pytest.mark.parametrize("flags", [{}, {"template": "{prompt}", "answer": "completion"}], ids=["usual", "template"])
def test_bad_and_empty_answers_are_dropped_and_counted(files, flags):
    found, counts = prepared(files, **flags)
    assert trained(found) == [" 4", " 6"] and (counts.records, counts.dropped) == (2, 2)
    assert counts.left_out == {"answers that are marked as bad": 1, "empty answers": 1}


def test_a_label_that_is_the_answer_or_a_texts_class_is_no_mark():
    records = jsonl([{"text": "Pigs fly.", "label": False}, {"text": "Birds do.", "label": 0}])
    assert trained(prepared({"in.jsonl": records}, template="{text}", answer="label")[0]) == ["0", "false"]
    assert prepared({"in.jsonl": records})[1].records == 2


def test_nan_in_a_field_that_is_used_is_empty_and_not_a_word():
    records = [{"prompt": "a", "completion": float("nan")}, *({"prompt": "a", "completion": c} for c in "bc")]
    assert trained(prepared({"in.json": json.dumps(records)})[0]) == ["b", "c"]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES, max_size=5), st.integers(1, 40), st.sampled_from([None, 1]), st.booleans())
def test_a_json_list_reads_as_it_does_whole_wherever_the_reads_end(values, size, indent, escaped):
    text = json.dumps(values, indent=indent, ensure_ascii=escaped)
    with mock.patch.object(json_lists, "READ", size):
        assert list(json_lists.JsonFile(io.StringIO(text)).records()) == values
        with pytest.raises(BadRecord):
            list(json_lists.JsonFile(io.StringIO(text[:-1])).records())
