"""Chromium, with no way to reach anything but loopback."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.kit import tool

PHONE = {"width": 360, "height": 740}


@contextmanager
def browser_page():
    """The page lists what it has `asked` for, and its `faults`."""
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=tool("chromium"), args=[only_loopback, "--no-proxy-server"]
        )
        page = browser.new_page(viewport=PHONE)
        page.set_default_timeout(120_000)
        page.asked, page.faults = [], []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: message.type == "error" and page.faults.append(message.text))
        yield page
        browser.close()


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def column(page, number):
    return page.locator(f"#miners tbody td:nth-child({number})").all_inner_texts()
