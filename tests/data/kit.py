"""What the tests of data share."""

import io
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet

from template.data.dataset import Dataset
from template.data.prepare.pipeline import Recipe, prepare


@contextmanager
def in_this_process():
    """A pool that runs each task when its result is asked for."""
    yield (lambda task: task), 1


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(records, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def prepared(files, given=None, **recipe):
    """Writes `files` by name into a new folder, prepares it or the one `given`, and returns the data and counts."""
    folder = Path(tempfile.mkdtemp(dir="."))
    for name, content in files.items():
        (path := folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    _, counts = prepare([folder / "in" / (given or "")], folder / "out", Recipe(**recipe))
    return Dataset.open(folder / "out"), counts


def all_rows(dataset):
    return dataset.held_out(dataset.index.validation + dataset.index.train)
