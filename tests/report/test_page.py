"""The report, as a real browser builds it."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from template.report.charts import Chart
from template.report.journal import SCORES_FILE, append_lines, read_events, read_receipts
from tests.kit import STORED, succeeded, waggle
from tests.public.browser import SCREENS, assert_usable, browser_page, drawn, point_at

HOSTILE = '"><img src=x onerror="document.title=1"></td><script>document.title=1</script>{{ 7*7 }}'


@pytest.mark.parametrize("screen", SCREENS)
def test_the_page_stands_alone_gives_exact_values_and_keeps_a_hostile_reason_text(screen):
    folder = shutil.copytree(STORED / "validator", Path("node"))
    receipts = list(read_receipts(folder))
    append_lines(folder / SCORES_FILE, [receipts[-1].model_copy(update={"reason": HOSTILE, "round": 99}).encode()])
    succeeded(waggle("report", folder, "--out", "page.html"))
    first = read_events(folder, "round")[0]
    with browser_page(screen) as page:
        page.goto(address := Path("page.html").absolute().as_uri())
        loss, weights, traffic, phases = charts = page.locator(".chart").all()
        for chart in charts:
            assert drawn(chart)
            point_at(page, chart, 0)
        expect(loss.locator("output")).to_contain_text(f"held out: {first['loss']:.7g}")
        expect(weights.locator("output")).to_contain_text("UID 2: ")
        expect(traffic.locator("output")).to_contain_text(f"sent: {first['bytes_sent']:,} B")
        expect(phases.locator("output")).to_contain_text(f"screen: {first['phases']['screen']:.7g} s")
        cells = page.locator("td[title]")
        assert cells.count() == len(receipts) + 1 and cells.last.get_attribute("title").endswith(HOSTILE)
        assert page.get_by_text(HOSTILE).count() == 1 and page.title() == "Waggle: node"
        assert_usable(page)
        assert page.asked == [address] and not page.faults and not page.locator("img").count()


def test_no_name_in_a_chart_can_end_its_script():
    written = Chart("Phases", "", {"</script><!--": {1: 0.5}}).json
    assert "<" not in written and json.loads(written)["lines"] == {"</script><!--": {"1": 0.5}}
