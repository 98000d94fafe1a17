"""The report, as a real browser builds it."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

from template.report.journal import SCORES_FILE, append_lines, read_receipts
from tests.kit import STORED, succeeded, tool, waggle

HOSTILE = '"><img src=x onerror="document.title=1"></td><script>document.title=1</script>{{ 7*7 }}'


class Dom(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_page_stands_alone_and_a_hostile_reason_stays_text(tmp_path):
    folder = shutil.copytree(STORED / "validator", tmp_path / "node")
    receipts = list(read_receipts(folder))
    append_lines(folder / SCORES_FILE, [receipts[-1].model_copy(update={"reason": HOSTILE, "round": 99}).encode()])
    succeeded(waggle("report", folder, "--out", "page.html"))
    quiet = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags = [*quiet.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [
        tool("chromium"),
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        f"file://{tmp_path}/page.html",
    ]
    dom = Dom(succeeded(subprocess.run(command, capture_output=True, text=True, timeout=300)))
    names = [name for name, _ in dom.tags]
    assert names.count("svg") == 4 and not {"script", "img", "link"} & set(names)
    assert {"Waggle: node", HOSTILE, "held out", "UID 2", "sent", "screen"} <= set(dom.texts)
    cells = [attributes["title"] for name, attributes in dom.tags if name == "td" and "title" in attributes]
    assert len(cells) == len(receipts) + 1 and cells[-1].endswith(HOSTILE)
    assert all(
        value.startswith("#") for _, found in dom.tags for key, value in found.items() if key.endswith(("href", "src"))
    )
