import csv
import io

from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from template.protocol import Receipt
from template.report.journal import EVENTS_FILE, SCORES_FILE, ScoreLog, read_events, write_event
from template.report.logs import as_text
from template.report.scores import receipts_table, write_csv
from tests.kit import DIGEST


@given(st.text())
def test_any_text_becomes_one_printable_line(text):
    assert as_text(text).isprintable()
    assert as_text(text) == text or not text.isprintable()


def test_a_line_cut_short_by_a_crash_spoils_no_other(tmp_path):
    write_event(tmp_path, "round", round=1)
    with (tmp_path / EVENTS_FILE).open("ab") as file:
        file.write(b'{"event": "weights", "weights": {"1": 1.0}')
    assert len(read_events(tmp_path, "round")) == 1
    write_event(tmp_path, "round", round=2)
    assert [event["round"] for event in read_events(tmp_path, "round")] == [1, 2]


def receipt_with(reason):
    return Receipt(
        **dict.fromkeys(("signer", "hotkey"), "5" * 48),
        **dict.fromkeys(("round", "uid", "registered_at", "mean_gain", "mean_work"), 255),
        run=DIGEST,
        peer_id=None,
        verdict="withheld",
        reason=reason,
        proven=False,
        weight=0.5,
    )


def test_a_peers_text_is_no_formula_in_csv():
    write_csv([receipt_with('=HYPERLINK("x"),\n1')], out := io.StringIO(), header=True)
    (row,) = csv.DictReader(out.getvalue().splitlines())
    assert (row["reason"], row["weight"]) == ('\'=HYPERLINK("x"),\\n1', "0.5")


def test_following_a_log_gives_each_receipt_once_it_is_whole(tmp_path):
    first, second = (receipt_with(reason).encode() + b"\n" for reason in "ab")
    (tmp_path / SCORES_FILE).write_bytes(first + second[:9])
    log = ScoreLog(tmp_path)
    assert [receipt.reason for receipt in log.read_on()] == ["a"]
    (tmp_path / SCORES_FILE).write_bytes(first + second)
    assert [receipt.reason for receipt in log.read_on()] == ["b"]


def test_the_table_fits_a_terminal_and_shows_a_peers_text_as_text():
    receipt = receipt_with("[red]x[/red] \x1b[2J " + "y" * 300)
    Console(file=(out := io.StringIO()), width=80).print(receipts_table([receipt]))
    assert "[red]x[/red] \\x1b[2J" in out.getvalue() and out.getvalue().count("y") == 300
    assert max(map(len, out.getvalue().splitlines())) <= 80
