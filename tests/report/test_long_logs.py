"""The commands that read scores, on logs that have been cut, damaged or have grown long."""

import csv
import json
import shutil
import tracemalloc
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from typer.testing import CliRunner

from template.cli import app, scores
from template.errors import WaggleError
from template.report import page, segments
from template.report import scores as tables
from template.report.archive import tidy
from template.report.charts import Chart
from template.report.journal import EVENTS_FILE, SCORES_FILE, ScoreLog, append_lines, read_receipts, write_event
from tests.kit import STORED

SAMPLE = list(read_receipts(STORED / "validator"))[-1]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 30_000)
    monkeypatch.setattr(segments, "BLOCK_BYTES", 8000)


def write(folder, rounds, **changes):
    folder.mkdir(exist_ok=True)
    for number in rounds:
        receipts = (SAMPLE.model_copy(update={"round": number, "uid": uid, **changes}) for uid in range(1, 12))
        append_lines(folder / SCORES_FILE, [receipt.encode() for receipt in receipts])
        write_event(folder, "round", round=number, loss=1 / number)
    tidy(folder, 1 << 30)
    return folder


def said(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def shown(*words):
    return [(receipt["round"], receipt["uid"]) for receipt in json.loads(said("scores", *words, "--json"))]


def test_every_filter_reads_across_the_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "TABLE_ROWS", 7)
    write(tmp_path, range(1, 20))
    write(tmp_path, [20], verdict=scores.Verdict.HARMFUL)
    assert len(list(tmp_path.glob("logs/*.gz"))) == 3
    assert shown(tmp_path) == shown(tmp_path, "--verdict", "harmful") == [(20, uid) for uid in range(1, 12)]
    assert shown(tmp_path, "--uid", 1) == [(number, 1) for number in range(1, 21)]
    assert shown(tmp_path, "--round", 1, "--uid", 11) == [(1, 11)] and shown(tmp_path, "--round", 99) == []
    assert len(list(csv.DictReader(said("scores", tmp_path, "--all", "--csv").splitlines()))) == 20 * 11
    table = said("scores", tmp_path, "--uid", 1).splitlines()
    assert sum("verdict" in row for row in table) == 1
    assert (
        len({row.index(word) for row in table for word in ("verdict", SAMPLE.verdict, "harmful") if word in row}) == 1
    )


def test_the_latest_round_and_an_explanation_read_only_the_end_of_the_log(tmp_path):
    (tmp_path / SCORES_FILE).write_bytes(b'{"uid":1}\n' * 4000)
    write(tmp_path, range(1, 14))
    assert len(shown(tmp_path)) == 11 and "Its last 12 rounds" in said("explain", tmp_path, "--uid", 1)
    with pytest.raises(WaggleError, match=r"scores-00000001\.jsonl, line 1: "):
        shown(tmp_path, "--all")


def test_a_line_that_no_crash_explains_is_located(tmp_path):
    (tmp_path / SCORES_FILE).write_bytes((SAMPLE.encode() + b"\n") * 30 + b"edited\n")
    with pytest.raises(WaggleError, match=r"scores\.jsonl, line 31: the receipt is malformed"):
        shown(tmp_path)


def test_following_goes_on_from_the_latest_round_across_a_cut(tmp_path):
    log = ScoreLog(write(tmp_path, [1, 2]))
    assert {receipt.round for receipt in log.latest_round()} == {2}
    write(tmp_path, range(3, 12))
    assert [receipt.round for receipt in log.read_on() if receipt.uid == 1] == list(range(3, 12))


def test_listing_every_receipt_takes_no_more_memory_at_five_times_the_rounds(tmp_path):
    def peak(rounds):
        folder = write(tmp_path / str(rounds), range(1, rounds + 1))
        with Path("out").open("w") as out, redirect_stdout(out):
            tracemalloc.start()
            scores.scores(folder, every=True, as_json=True)
            size = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert len(json.loads(Path("out").read_text())) == 11 * rounds
        return size

    assert peak(12) * 1.5 > peak(60)


def test_the_report_thins_its_charts_and_keeps_the_last_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_POINTS", 10)
    monkeypatch.setattr(page, "GRID_ROUNDS", 3)
    monkeypatch.setattr(page, "charts_of_a_node", lambda events, *_: [Chart(str([e["round"] for e in events]), "", {})])
    said("report", write(tmp_path, range(1, 31)))
    html = Path("report.html").read_text()
    assert "[1, 5, 9, 13, 17, 21, 25, 29, 30]" in html and "round</th><th>28</th><th>29</th><th>30</th></tr>" in html


@pytest.mark.parametrize("damage", [bytes(5000), bytes(5000) + b"\n", b'{"version": 1, "ev' + bytes(9) + b'nd": 3}\n'])
def test_what_a_power_cut_leaves_in_the_logs_stops_no_command(tmp_path, monkeypatch, damage):
    def seen(events, receipts, _):
        return [Chart(f"{len(events)} and {len(list(receipts))}", "", {})]

    monkeypatch.setattr(page, "charts_of_a_node", seen)
    folder = shutil.copytree(STORED / "validator", tmp_path / "node")
    before = shown(folder), said("explain", folder, "--uid", 2)
    for path in (folder / EVENTS_FILE, folder / SCORES_FILE):
        first, rest = path.read_bytes().split(b"\n", 1)
        path.write_bytes(first + b"\n" + damage + rest + damage)
    assert (shown(folder), said("explain", folder, "--uid", 2)) == before
    said("report", folder)
    assert "3 and 9" in Path("report.html").read_text()
