"""Records out of Parquet and Arrow. A Parquet file's own sizes are checked before any of it is unpacked."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from template.data.prepare import records
from template.data.prepare.records import BadRecord, check_columns, record_limit

BATCH_ROWS = 256  # at most
BATCH_BYTES = 1 << 27
MOST_PACKING = 100  # of a column that unpacks to over a batch's bytes. Text packs by 3 to 20.
BUFFER_BYTES = 1 << 24  # for all columns together
LARGEST_FOOTER = 1 << 27  # bytes
UTF8_BYTES = 4  # in a character, at most


def _batch_records(batches: Iterator[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        check_columns(batch.num_columns)
        for at in range(0, len(batch), BATCH_ROWS):
            yield from batch.slice(at, BATCH_ROWS).to_pylist()


def _metadata(file: IO[bytes]) -> Any:
    file.seek(-8, 2)
    ending = file.read(8)
    if ending.endswith(b"PAR1") and int.from_bytes(ending[:4], "little") > LARGEST_FOOTER:
        raise BadRecord(f"its list of columns and row groups is over {LARGEST_FOOTER >> 20} MiB; save fewer of them")
    about = pyarrow.parquet.read_metadata(file)
    check_columns(about.num_columns)
    return about


def row_groups(file: IO[bytes]) -> list[int]:
    """The number of rows in each row group of a Parquet file."""
    about = _metadata(file)
    return [about.row_group(number).num_rows for number in range(about.num_row_groups)]


def _largest_repeat(column: Any) -> float:
    """About the most bytes in a value that is stored once for many rows. Raises BadRecord for a column too large."""
    size = column.total_uncompressed_size
    packing = size / max(1, column.total_compressed_size)
    if size > BATCH_BYTES and (packing > MOST_PACKING or size > column.num_values * UTF8_BYTES * records.MAX_RECORD):
        raise BadRecord(
            f"its column {column.path_in_schema[:40]!r} unpacks to {size >> 20:,} MiB in one row group; "
            f"keep each field within {record_limit()}, and save smaller row groups"
        )
    stored = column.data_page_offset - column.dictionary_page_offset if column.has_dictionary_page else 0
    return float(min(size, stored * packing))


def parquet_records(file: IO[bytes], groups: range | None) -> Iterator[dict[str, Any]]:
    about = _metadata(file)
    buffer = BUFFER_BYTES // max(16, about.num_columns)
    opened = pyarrow.parquet.ParquetFile(file, metadata=about, buffer_size=buffer, pre_buffer=False)
    for number in groups or range(about.num_row_groups):
        group = about.row_group(number)
        repeated = sum(_largest_repeat(group.column(at)) for at in range(group.num_columns))
        rows = min(BATCH_ROWS, max(1, int(BATCH_BYTES // (1 + repeated))))
        yield from _batch_records(opened.iter_batches(rows, [number], use_threads=False))


def arrow_records(file: IO[bytes], head: bytes) -> Iterator[dict[str, Any]]:
    """The records in Arrow's file format, or in its stream format, which `datasets` saves."""
    if not head.startswith(b"ARROW1"):
        return _batch_records(pyarrow.ipc.open_stream(file))
    opened = pyarrow.ipc.open_file(file)
    return _batch_records(map(opened.get_batch, range(opened.num_record_batches)))
