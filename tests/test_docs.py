"""The docs' links lead somewhere, and their examples are what the code gives."""

import re
from pathlib import Path

import pytest

from template.scoring.signals import Estimate, Signals, usual_gain
from template.scoring.standings import FULL_GAIN, Standing
from template.scoring.yardstick import WorkCurve, Yardstick
from template.spec import Scoring, load_spec
from template.validator.weights import paid_out
from tests.kit import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = ("template/**/*.py", "template/**/*.html", "neurons/*.py", "waggle/*.py", "benchmarks/**/*.py")
OTHER_FILES = ("scripts/**/*.*", "runs/*.toml", "Dockerfile", ".env.example", "min_compute.yml")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, start):
    name, _, anchor = link.partition("#")
    target = start.parent / name if name else start
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(link, page)] == []


def test_every_page_that_the_source_names_exists():
    paths = [path for pattern in SOURCES + OTHER_FILES for path in ROOT.glob(pattern) if path.suffix != ".pyc"]
    named = [(path, link) for path in paths for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())]
    assert named
    assert [(path.name, link) for path, link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_example_spec_loads():
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/spec.md").read_text(), re.DOTALL)[1]
    Path("my-run.toml").write_text(example)
    spec = load_spec("my-run.toml")
    assert (spec.name, spec.timing.blocks) == ("my-run", 30)


def three_miners():
    """The cells of the worked example, by the label of their row."""
    section = (ROOT / "docs/scoring.md").read_text().partition("### Three miners")[2].partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if re.match(r"\| \w", line)]
    return {label: cells for label, *cells in rows}


def standing_of(size, work, gain, missed, harms):
    """A full window of like tests. The harmful ones came first."""
    window = Scoring().window
    yardstick = Yardstick(Estimate(1, 0.01), Estimate(1, 0.1), WorkCurve(correlation=0.05, saturation=0.15))
    test = yardstick.relative(Signals(Estimate(gain, 0.01), Estimate(work, 0.1), size=size))
    rounds = [test.model_copy(update={"harmful": number < harms}) for number in range(window)]
    return Standing(rounds=rounds, missed=[number < missed for number in range(window)])


def test_the_three_miners_are_paid_as_the_page_says():
    table = three_miners()
    labels = ("size", "work", "gain", "missed rounds", "harmful updates")
    measured = [list(map(float, table.pop(label))) for label in labels]
    standings = [standing_of(*miner) for miner in zip(*measured, strict=True)]
    total = sum(standing.score for standing in standings)
    shares = {uid: standing.score / total for uid, standing in enumerate(standings)}
    on_chain = paid_out(shares, Scoring(burn=0.1, max_share=0.6), owner=99)
    computed = {
        "needed work": [standing.rounds[-1].needed for standing in standings],
        "shown": [standing.rounds[-1].compute for standing in standings],
        "attendance": [standing.attendance for standing in standings],
        "compute": [standing.compute for standing in standings],
        "usual gain": [usual_gain(size) for size in measured[0]],
        "gain factor": [min(1, standing.gain / FULL_GAIN) for standing in standings],
        "score": [standing.score for standing in standings],
        "weight": list(shares.values()),
        "on chain, with `burn = 0.1` and `max_share = 0.6`": [on_chain[uid] for uid in shares],
    }
    assert table.keys() == computed.keys()
    for label, cells in table.items():
        rounding = 0.5 * 10 ** -len(cells[0].partition(".")[2])
        assert list(map(float, cells)) == pytest.approx(computed[label], abs=rounding), label
