"""Logs are cut, compressed and bounded, and lose nothing to a crash, a full disk or a reader's bad timing."""

import gzip
import logging
import os
import random
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from template.report import archive, segments
from template.report.archive import tidy
from template.report.journal import EVENTS_FILE, SCORES_FILE, last_event, read_events, write_event
from template.report.logs import LOG_FILE, start_logging
from template.report.segments import START, Log
from tests.disk import no_room_beyond
from tests.kit import wait_until

ALL = 1 << 30


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 200)
    monkeypatch.setattr(segments, "BLOCK_BYTES", 64)
    monkeypatch.setattr(segments, "HELD_BLOCKS", 2)


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / SCORES_FILE)


def line(number):
    return b"%06d " % number + random.Random(number).randbytes(40).hex().encode()


def lines_of(blocks):
    return b"".join(block.data for block in blocks).splitlines()


def both_ways(log):
    found = lines_of(log.forwards())
    assert lines_of(reversed(list(log.backwards()))) == found
    return found


@contextmanager
def before_each_line(action):
    """Call `action` before every line of the code that writes and reads logs."""

    def trace(frame, event, _):
        if Path(frame.f_code.co_filename).stem not in ("segments", "archive", "files"):
            return None
        if event == "line":
            action()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@given(st.lists(st.one_of(st.just("tidy"), st.binary(max_size=9), st.lists(st.integers(1, 300), max_size=3))))
def test_what_was_appended_is_read_back_whatever_was_torn_or_compressed(tmp_path_factory, steps):
    log, written, followed, position = Log(tmp_path_factory.mktemp("log") / SCORES_FILE), [], [], START
    for step in steps:
        if step == "tidy":
            tidy(log.path.parent, ALL)
        elif isinstance(step, bytes):
            with log.path.open("ab") as file:
                file.write(step.replace(b"\n", b"\0"))
        else:
            log.append(new := [b"%d" % len(written) * size for size in step])
            written += new
        for block in log.forwards(position):
            followed, position = followed + lines_of([block]), block.end
    assert both_ways(log) == followed == written


def test_only_the_oldest_go_and_never_what_an_earlier_release_wrote(log, caplog):
    caplog.set_level(logging.INFO)
    log.path.write_bytes(old := b"".join(line(number) + b"\n" for number in range(100)))
    for number in range(100, 160):
        log.append([line(number)])
        tidy(log.path.parent, 1000)
    assert log.plain(1).read_bytes() == old
    assert 700 < sum(path.stat().st_size for path in log.folder.glob("*.gz")) <= 1000
    kept = [int(each[:6]) for each in both_ways(log)]
    assert kept == [*range(100), *range(kept[100], 160)] and kept[100] > 130
    assert f"Removed {log.compressed(2)}" in caplog.text
    assert gzip.decompress(log.compressed(log.numbers()[-1]).read_bytes()).startswith(b"0001")


@pytest.mark.parametrize("power_cut", [False, True])
def test_a_crash_at_any_moment_loses_no_line_that_was_taken(log, tmp_path_factory, monkeypatch, power_cut):
    def fsync(handle):
        synced[os.fstat(handle).st_ino] = os.fstat(handle).st_size

    def note_the_disk():
        files = {path: path.stat() for path in log.path.parent.rglob("*") if path.is_file()}
        for inode in synced.keys() - {found.st_ino for found in files.values()}:
            del synced[inode]
        sizes = {path: synced.get(found.st_ino, 0) if power_cut else found.st_size for path, found in files.items()}
        held = {path: path.read_bytes()[: sizes[path]].ljust(files[path].st_size, b"\0") for path in files}
        disks[tuple((path.relative_to(log.path.parent), data) for path, data in sorted(held.items()))] = taken

    synced, disks, taken = {}, {}, 0
    monkeypatch.setattr(os, "fsync", fsync)
    for number in range(7):
        with before_each_line(note_the_disk):
            log.append([line(number)], durably=True)
            taken += 1
            if number == 6:
                tidy(log.path.parent, ALL)
    assert any(".partial" in str(path) for disk in disks for path, _ in disk)
    for disk, taken in disks.items():
        after = Log(tmp_path_factory.mktemp("after") / SCORES_FILE)
        for path, data in disk:
            (after.path.parent / path).parent.mkdir(exist_ok=True)
            (after.path.parent / path).write_bytes(data)
        found = both_ways(after)
        assert found == list(map(line, range(len(found)))) and len(found) >= taken
        after.append([b"next"])
        tidy(after.path.parent, ALL)
        assert both_ways(after) == [*found, b"next"] and not list(after.folder.glob(".partial*"))


@pytest.mark.parametrize("backwards", [False, True])
def test_a_reader_misses_and_repeats_nothing_whenever_the_log_is_cut(tmp_path, monkeypatch, backwards):
    def write_at_the_moment():
        if next(moments) == moment:
            log.append([line(3) * 3])
            tidy(log.path.parent, ALL)

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(archive, "LOGS", [SCORES_FILE])
    for moment in count():
        (log := Log(tmp_path / str(moment) / SCORES_FILE)).path.parent.mkdir()
        for number in range(3):
            log.append([line(number) * 3])
        moments = count()
        with before_each_line(write_at_the_moment):
            blocks = list(log.backwards())[::-1] if backwards else list(log.forwards())
        if next(moments) <= moment:
            break
        assert lines_of([*blocks, *log.forwards(blocks[-1].end)]) == [line(number) * 3 for number in range(4)]
    assert moment > 50


WRITER = """
import itertools, pathlib, sys
from template.report import archive, segments
segments.SEGMENT_BYTES, archive.PAUSE_SECONDS = 2000, 0
log = segments.Log(pathlib.Path(sys.argv[1]))
with archive.archiving(log.path.parent, 1 << 30):
    for number in itertools.count(int(sys.argv[2])):
        log.append([b"%099d" % number])
"""


def test_a_reader_follows_a_writer_that_is_killed_and_started_again(log, monkeypatch):
    def read_on():
        nonlocal position
        for block in log.forwards(position):
            seen.extend(map(int, lines_of([block])))
            position = block.end
        return len(seen)

    monkeypatch.setattr(segments, "BLOCK_BYTES", 1 << 20)
    seen, position = [], START
    for _ in range(2):
        enough = len(seen) + 300
        with subprocess.Popen([sys.executable, "-c", WRITER, log.path, str(len(seen))]) as writer:
            try:
                wait_until(lambda enough=enough: read_on() > enough and any(log.folder.glob("*.gz")), 60)
            finally:
                writer.kill()
        read_on()
    assert seen == list(range(len(seen)))


def test_a_damaged_segment_is_named_and_the_rest_is_read(log, caplog):
    for number in range(12):
        log.append([line(number)])
    tidy(log.path.parent, ALL)
    log.compressed(2).write_bytes(bytes(100))
    assert both_ways(log) == [line(number) for number in (0, 1, 2, *range(6, 12))]
    assert caplog.text.count(f"{log.compressed(2)} is damaged") == 1


def test_a_full_disk_costs_its_lines_and_one_warning_for_each_log(tmp_path, capsys):
    start_logging(tmp_path)
    write_event(tmp_path, "round", round=1)
    with no_room_beyond(60):
        for number in (2, 3):
            write_event(tmp_path, "round", round=number)
    write_event(tmp_path, "round", round=4)
    logging.getLogger("template").info("there is room again")
    said = capsys.readouterr().err
    assert [said.count(f"Could not write to {tmp_path / name}") for name in (EVENTS_FILE, LOG_FILE)] == [1, 1]
    assert "Traceback" not in said and (tmp_path / LOG_FILE).read_text().split(" ", 2)[2].count("\n") == 1
    assert (tmp_path / EVENTS_FILE).read_text().count("version") == 2
    assert [event["round"] for event in read_events(tmp_path, "round")] == [1, 4]


def test_a_segment_that_there_is_no_room_to_compress_stays_until_there_is(log, caplog):
    for number in range(9):
        log.append([line(number)])
    with no_room_beyond(50):
        tidy(log.path.parent, ALL)
    assert "Could not compress" in caplog.text and sorted(log.folder.iterdir()) == [log.plain(1), log.plain(2)]
    tidy(log.path.parent, ALL)
    assert log.compressed(2).exists() and both_ways(log) == list(map(line, range(9)))


@given(st.integers(0, 700), st.integers(1, 300), st.binary(max_size=3))
def test_damage_costs_only_the_events_that_it_touches(tmp_path_factory, at, size, junk):
    folder = tmp_path_factory.mktemp("events")
    written = [b'{"version": 1, "event": "round", "round": %d}\n' % number for number in range(10, 25)]
    data, width = b"".join(written), len(written[0])
    (folder / EVENTS_FILE).write_bytes(data[:at] + bytes(size) + junk + bytes(1) + data[at + size :])
    write_event(folder, "round", round=25)
    untouched = [n for n in range(10, 25) if (n - 9) * width <= at or (n - 10) * width >= at + size]
    found = [event["round"] for event in read_events(folder, "round")]
    assert found == sorted(set(found)) and {*untouched, 25} <= set(found) <= set(range(10, 26))
    assert last_event(folder, "round")["round"] == 25
