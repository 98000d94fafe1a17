"""The dashboard in a browser, at a phone's width and a desktop's."""

import asyncio
import json
import threading
import time
import urllib.request
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from template.devnet.processes import reserved_port
from template.errors import WaggleError
from template.operator.subnet_reader import RunHistory
from template.public import pages
from template.public.dashboard import Dashboard
from template.public.database import Scores
from template.public.lookout import DataSummary, Lookout
from template.public.status import Snapshot
from tests.kit import DIGEST
from tests.public.browser import SCREENS, assert_usable, browser_page, column, drawn, point_at, uids
from tests.public.made_up import fill, made_up_subnet

HOSTILE = '"><img src=x onerror="document.title=1"></script><script>document.title=1</script>{{ 7*7 }}'
DATA = DataSummary(digest=DIGEST, tokenizer="bytes", rows=52_000, max_length=64, answers=False)


class Served:
    """A dashboard on a thread of its own, which is shown looks by hand."""

    def __init__(self, loop, stack, port):
        self._loop = loop
        self.lookout = Lookout(Path("public"), 1, 20)
        self._board = Dashboard(self.lookout)
        self.address = self.run(stack.enter_async_context(self._board.serving("127.0.0.1", port)))

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def show(self, metagraph, hyperparameters, snapshot):
        self.lookout.take(metagraph, hyperparameters, snapshot, DATA)
        self.run(self._board.redraw())

    def look_at_a_chain_that_is_down(self):
        with reserved_port() as closed, pytest.raises(WaggleError):
            self.run(self.lookout.look(f"devnet://127.0.0.1:{closed}"))
        self.run(self._board.redraw())

    def get(self, name):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.address + name).read()


@contextmanager
def serving(port=0):
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield Served(loop, stack := AsyncExitStack(), port)
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def board():
    with serving() as served:
        yield served


@pytest.fixture(params=SCREENS)
def page(request):
    with browser_page(request.param) as page:
        yield page


def refresh(page):
    """At once, and not at the page's own pace."""
    page.evaluate("refresh().then(showAge)")


def test_a_full_subnet_is_read_searched_and_sorted_and_hostile_text_stays_text(board, page):
    metagraph, hyperparameters, snapshot = made_up_subnet(miners=254, rounds=120)
    run = snapshot.sealed.seal.run
    fill(board.lookout.database, run, 3, 120)
    receipts = [snapshot.receipts[0].model_copy(update={"reason": HOSTILE}), *snapshot.receipts[1:]]
    board.lookout.database.add_scores(Scores(run=run, round=9, state_hash=DIGEST, loss=2, tasks={HOSTILE: {"acc": 1}}))
    board.show(metagraph, hyperparameters, replace(snapshot, receipts=receipts))
    page.goto(board.address)
    expect(page.locator("#condition")).to_have_text("All is well")
    expect(page.locator("#lead")).to_contain_text("model from scratch on public data: 52,000 rows of text")
    expect(page.locator("#progress")).to_contain_text("120 of 1,000 rounds trained")
    expect(page.locator("#loss .value")).to_have_text(f"{snapshot.history.rounds[-1].loss:.4f}")
    expect(page.locator("#merged .value")).to_have_text("90%")
    expect(page.locator("#validators")).to_contain_text("0.970")
    assert page.locator("#merged").bounding_box()["y"] < page.viewport_size["height"] and len(uids(page)) == 254
    assert page.locator(".tall").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert drawn(page.locator("#chart-4"))[0] == [[9], [1]] and HOSTILE in page.locator("#chart-4 h2").inner_text()
    assert_usable(page)

    for descending in (True, False):
        page.get_by_role("button", name="weight").click()
        weights = list(map(float, column(page, 3)))
        assert len(set(weights)) > 20 and weights == sorted(weights, reverse=descending)
    if page.screen == "desktop":
        page.get_by_role("button", name="Copy the run's digest").click()
        assert page.evaluate("navigator.clipboard.readText()") == run not in page.locator("main").inner_text()
    for typed, found in [("200", [200]), ("no such", []), (receipts[0].hotkey[20:28].upper(), [2])]:
        page.fill("#find", typed)
        assert uids(page) == found and page.locator("#none-found").is_visible() != bool(found)

    page.press("#find", "Enter")
    expect(page).to_have_title("Waggle: UID 2")
    a_day = 20 * metagraph.neurons[2].emission
    shown = [float(page.locator(f"#{name} .value").inner_text()) for name in ("pay", "tao")]
    assert shown == pytest.approx([a_day, 0.02 * a_day], rel=1e-3)
    expect(page.locator("#advice")).to_contain_text("Train more rows")
    expect(page.locator("#eviction")).to_contain_text("It is immune for another 93 min.")
    assert page.locator("#receipts td").nth(3).inner_text() == HOSTILE and page.locator("#receipts tr").count() == 101
    assert len(drawn(page.locator("#chart-1"))[0][0]) == 120
    assert_usable(page)
    assert not page.faults and not page.locator("img").count()

    for wrong in ("miners/999", "no/such/page"):
        assert page.goto(board.address + wrong).status == 404
        assert_usable(page)
        page.get_by_role("link", name="Back to the subnet").click()
        expect(page).to_have_url(board.address)
    assert all(url.startswith(board.address) for url in page.asked)


def test_a_chart_gives_exact_values_and_zooms_and_a_refresh_disturbs_nothing(board, page):
    board.show(*made_up_subnet(miners=60, rounds=101))
    page.goto(board.address)
    chart = page.locator("#chart-1")
    readout = chart.locator("output")
    point_at(page, chart, 0.5)
    expect(readout).to_have_text(f"Round 51 loss: {1 + 4 / 51**0.3:.7g}")
    chart.locator(".frame").press("ArrowLeft")
    expect(readout).to_have_text(f"Round 50 loss: {1 + 4 / 50**0.3:.7g}")
    chart.locator(".frame").press("+")
    chart.get_by_role("button", name="Zoom in").click()
    assert drawn(chart)[0][0] == list(range(38, 63))
    if page.screen == "desktop":
        box = chart.locator(".frame").bounding_box()
        page.mouse.move(box["x"] + 100, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 200, box["y"] + 100, steps=3)
        page.mouse.up()
        page.wait_for_function("() => document.querySelector('.plot').data[0].x.length < 12")
    zoomed = drawn(chart)

    page.get_by_role("button", name="weight").click()
    order = uids(page)
    page.locator("#miner-30 a").focus()
    page.locator("#miner-30 a").evaluate("link => getSelection().selectAllChildren(link.firstChild.parentNode)")
    scrolled = "[scrollY, document.querySelector('.tall').scrollTop]"
    before = page.evaluate(scrolled)
    board.show(*made_up_subnet(miners=60, rounds=115))
    expect(page.locator("#progress")).to_contain_text("Round 115")
    weights = list(map(float, column(page, 3)))
    assert uids(page) != order and weights == sorted(weights, reverse=True)
    assert page.evaluate("[document.activeElement.textContent, String(getSelection())]") == ["30", "30"]
    assert page.evaluate(scrolled) == before != [0, 0] and drawn(chart) == zoomed
    chart.get_by_role("button", name="Show all rounds").click()
    assert len(drawn(chart)[0][0]) == 115 and not page.faults


def test_a_part_of_a_chronicle_leaves_gaps_and_a_stopped_validator_leaves_the_history(board, page):
    metagraph, hyperparameters, snapshot = made_up_subnet(miners=3, rounds=20)
    told = [each for each in snapshot.history.rounds if each.round not in (8, 9, 20)]
    unpaid = replace(metagraph.neurons[-1], incentive=0)
    metagraph = replace(metagraph, neurons=(*metagraph.neurons[:-1], unpaid))
    board.show(metagraph, hyperparameters, replace(snapshot, history=RunHistory(told)))
    page.goto(board.address)
    expect(page.locator("#loss")).to_contain_text("No validator has given it for round 20.")
    expect(page.locator("#tokens")).to_contain_text("less 2 rounds that no validator told of")
    rounds, losses = drawn(page.locator("#chart-1"))[0]
    assert (rounds[6], losses[7], rounds[8], rounds[-1]) == (7, None, 10, 19)
    assert 10 not in drawn(page.locator("#chart-2"))[0][0] and column(page, 5)[-1] == "none"

    board.show(replace(metagraph, block=metagraph.block + 90), hyperparameters, Snapshot(why_not="They may be down."))
    refresh(page)
    expect(page.locator("#condition")).to_have_text("No seal for 3 rounds")
    assert page.locator("#notes .bad").bounding_box()["y"] < page.locator("#chart-1").bounding_box()["y"]
    assert drawn(page.locator("#chart-1"))[0] == [rounds, losses] and "-" not in column(page, 3)
    assert_usable(page)


def test_what_is_not_live_is_marked_stale_with_its_age(page):
    look = made_up_subnet(miners=3, rounds=20)
    stale = page.locator("#stale")
    with reserved_port() as port:
        with serving(port) as board:
            board.look_at_a_chain_that_is_down()
            page.goto(board.address)
            expect(page.locator("h1")).to_have_text("Waiting for the subnet")
            board.show(*look)
            refresh(page)
            expect(page.locator("#condition")).to_be_visible()
            assert stale.is_hidden() and len(drawn(page.locator("#chart-1"))[0][0]) == 20
            board.look_at_a_chain_that_is_down()
            refresh(page)
            assert "s ago. The dashboard has not seen the chain move" in stale.inner_text()
            assert page.locator("#condition").is_hidden() and json.loads(board.get("status.json"))["stale"]
            assert_usable(page)
            board.show(*look)
            refresh(page)
            assert stale.is_hidden()
        expect(stale).to_contain_text("s ago. The dashboard does not answer.", use_inner_text=True)
        with serving(port) as board:
            page.reload()
            expect(stale).to_be_visible()
            expect(page.locator("#progress")).to_contain_text("Round 20")
            assert page.locator("#condition").is_hidden() and len(drawn(page.locator("#chart-1"))[0][0]) == 20


def test_a_chain_that_answers_but_stands_still_grows_stale(board, monkeypatch):
    board.show(*(look := made_up_subnet(miners=3, rounds=20)))
    later = time.time() + board.lookout.stale_after + 1
    monkeypatch.setattr(time, "time", lambda: later)
    board.show(*look)
    assert board.lookout.status.stale


def test_a_run_of_another_chain_is_not_taken_for_this_ones(board):
    board.show(*(look := made_up_subnet(miners=3, rounds=20)))
    metagraph = replace(look[0], neurons=(look[0].neurons[0], replace(look[0].neurons[1], hotkey="another")))
    board.show(metagraph, look[1], Snapshot(why_not="It has sealed nothing."))
    assert board.lookout.status.run is None and b"chart-1" not in board.get("")


def test_a_look_does_not_wait_for_visitors(board, monkeypatch):
    board.show(*made_up_subnet(miners=3, rounds=20))
    drawing, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(pages, "miner_page", lambda *_: str(drawing.set() or may_end.wait(60)))
    (visitor := threading.Thread(target=board.get, args=["miners/2"])).start()
    assert drawing.wait(60)
    board.show(*made_up_subnet(miners=3, rounds=21))
    assert json.loads(board.get("status.json"))["round"] == 21 and visitor.is_alive()
    may_end.set()
    visitor.join()
