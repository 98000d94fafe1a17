"""Chromium, with no way to reach anything but loopback."""

from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.kit import tool

SCREENS = {
    "phone": {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"},
    "desktop": {"viewport": {"width": 1280, "height": 900}, "permissions": ["clipboard-read"]},
}
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def browser_page(screen="phone"):
    """The page lists what it has `asked` for, and its `faults`."""
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=tool("chromium"), args=[only_loopback, "--no-proxy-server"]
        )
        page = browser.new_page(**SCREENS[screen])
        page.set_default_timeout(PATIENCE_MS)
        page.screen, page.asked, page.faults = screen, [], []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: message.type == "error" and page.faults.append(message.text))
        yield page
        browser.close()


def assert_usable(page):
    """It fits the screen's width, and axe finds nothing serious."""
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    found = Axe().run(page, options={"resultTypes": ["violations"], "preload": False}).response["violations"]
    assert not [(each["id"], each["nodes"][0]["html"]) for each in found if each["impact"] in ("serious", "critical")]


def column(page, number):
    return page.locator(f"#miners tbody tr:not([hidden]) td:nth-child({number})").all_inner_texts()


def uids(page):
    return list(map(int, page.locator("#miners tbody tr:not([hidden]) a").all_inner_texts()))


def point_at(page, chart, share):
    """With a finger or the mouse, at that share of the plot's width."""
    frame = chart.locator(".frame")
    place = {"x": 52 + share * (frame.bounding_box()["width"] - 66), "y": 100}
    (frame.tap if page.screen == "phone" else frame.hover)(position=place)


def drawn(chart):
    """Each trace's rounds and values, as Plotly has them."""
    chart.locator(".main-svg").first.wait_for()
    return chart.locator(".plot").evaluate("plot => plot.data.map(({ x, y }) => [x, y])")
