"""Paged indexes, and blends of them."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import waggle as api
from template.data import output
from template.data.blend import mix
from template.data.dataset import Dataset
from template.data.order import Blended
from template.data.prepare.pipeline import Recipe, prepare
from template.errors import BadMessage, WaggleError
from template.protocol import Blob, DataIndex, DataPage, PagedSet
from template.scoring.signals import ScoringRows
from template.settings import Storage
from template.storage.bucket import Bucket
from template.storage.publish import publish_data
from tests.data.kit import jsonl, prepared
from tests.kit import DIGEST, succeeded, waggle


def lettered(letter, rows, **flags):
    """A folder whose rows all start with that letter, and differ."""
    Path(f"{letter}.txt").write_text("".join(f"{letter}{number:06d}\n" for number in range(rows)))
    prepare([f"{letter}.txt"], letter, Recipe(max_length=8, **flags))
    return letter


def letters(rows):
    return Counter(chr(row.tokens[0]) for row in rows)


def made_up(share, rows, shard_rows, page_shards):
    pages = (Blob(digest=DIGEST, size=1),) * -(-rows // (shard_rows * page_shards))
    return PagedSet(share=share, rows=rows, shard_rows=shard_rows, page_shards=page_shards, pages=pages)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(output, "PAGE_SHARDS", 5)
    monkeypatch.setattr(output, "MOST_LISTED", 10)


@pytest.fixture
def blend(small_pages):
    mix([(lettered("a", 9000), 0.7), (lettered("b", 2000), 0.3)], "blend")
    return Dataset.open("blend")


def test_a_paged_index_has_the_same_shards_and_a_draw_reads_only_its_own(request):
    listed = Dataset.open(Path(lettered("a", 9000)).rename("listed")).index
    request.getfixturevalue("small_pages")
    whole = Dataset.open(lettered("a", 9000))
    assert (listed.version, whole.index.version) == (1, 2)
    assert [shard for page in range(7) for shard in whole.page(0, page)] == list(listed.train)
    asked = []
    paged = Dataset(whole.index, lambda blob: asked.append(blob) or whole.read(blob))
    ids = paged.draw(100, "seed")
    assert not asked and len({row.tokens.tobytes() for row in paged.rows(ids)}) == 100
    assert len(asked) == 1 + 4


@given(st.integers(1, 300), st.integers(1, 9), st.integers(1, 6), st.integers(0, 400), st.integers(0, 9))
def test_draws_are_distinct_and_an_epoch_has_each_row_once(rows, shard_rows, page_shards, count, seed):
    order = Blended([made_up(PagedSet.WHOLE, rows, shard_rows, page_shards)])
    every = [divmod(row, shard_rows) for row in range(rows)]
    drawn = order.draw(count, seed)
    assert len(set(drawn) & set(every)) == len(drawn) == min(count, rows)
    assert sorted(order.epochs(seed, rows, rows)) == every
    assert order.epochs(seed, count, 50) == order.epochs(seed, 0, count + 50)[count:]


def test_every_page_is_drawn_from_as_often_as_it_has_rows():
    order = Blended([made_up(PagedSet.WHOLE, 250, 10, 10)])
    pages = Counter(order.draw(1, seed)[0][0] // 10 for seed in range(2000))
    assert [pages[page] / 2000 for page in range(3)] == pytest.approx([0.4, 0.4, 0.2], abs=0.04)


def test_twenty_trillion_tokens_fit_in_an_index(dataset):
    huge = made_up(PagedSet.WHOLE, 20 * 10**12 // 512, 256, 2048)
    encoded = DataIndex(**dict(dataset.index) | {"version": 2, "train": (), "sets": (huge,)}).encode()
    opened = Dataset(DataIndex.decode(encoded), read=None)
    assert opened.train_rows * 512 == 20 * 10**12 and len(set(opened.draw(5000, "seed"))) == 5000


def test_every_prefix_of_a_stream_and_the_validation_rows_have_the_blends_shares(blend):
    for seed in range(5):
        rows = blend.rows(blend.draw(300, seed))
        assert all(abs(letters(rows[:count])["b"] - 0.3 * count) <= 1 for count in range(1, 301))
    held_out = letters(blend.held_out(blend.index.validation))
    assert held_out["b"] == 100 and held_out["a"] == pytest.approx(233, abs=2)
    ids = blend.epochs(0, 0, 6000)
    assert letters(blend.rows(ids))["b"] == 1800 and len(set(ids)) == 6000
    assert blend.epochs(0, 99_990, 20) == blend.epochs(0, 99_950, 60)[40:]


def test_a_blend_can_be_blended_and_a_set_counts_once(blend):
    again = api.mix_data({"blend": 1, "b": 1}, "again")
    assert [each.share for each in again.index.sets] == [35_000, 65_000]
    assert letters(again.rows(again.draw(100)))["a"] == 35


def test_skill_at_one_set_does_not_pass_for_work(blend, spec):
    """An update that is better than the reference on every row of one set, whether it has seen them or not."""
    draw = ScoringRows(blend, spec.changed(scoring={"fresh_rows": 96, "own_rows": 16}).scoring, "seed")
    works = []
    for hotkey in range(8):
        own = draw.own(blend.draw(600, hotkey))
        on_own, on_fresh = (
            np.array([row.tokens[0] == ord("b") for row in rows], float) for rows in (own.sample, draw.fresh)
        )
        on_fresh = on_fresh[list(own.unseen)]
        apart = own.apart_from_sets(on_own + 0.25, on_fresh)
        works.append(on_own.mean() - on_fresh.mean())
        assert apart[0].mean() - apart[1].mean() == pytest.approx(0.25)
    assert max(works) > 0.05


def test_a_set_that_is_too_small_for_its_weight_is_refused(blend, spec):
    blend.check_fits(spec)
    with pytest.raises(WaggleError, match="Set 2 of the blend has 1,900 training rows"):
        blend.check_fits(spec.changed(inner={"max_batch": 64}))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "b:1"], "FOLDER:WEIGHT"),
        (["a:0", "b:1"], "above 0"),
        (["a:nan", "b:1"], "above 0"),
        (["a:1e-9", "b:1"], "under 1 row"),
        (["a:1", "none:1"], "no index.json"),
        (["a:1", "other:1"], "different vocabularies"),
    ],
)
def test_a_blend_that_cannot_be_made_is_refused(answers_folder, words, message):
    Path("other").symlink_to(answers_folder)
    lettered("a", 600), lettered("b", 600)
    done = waggle("data", "mix", *words, "--out", "out")
    assert done.returncode == 78 and message in done.stderr and not list(Path().glob("*out*"))


def test_an_index_or_a_page_that_does_not_add_up_is_refused(blend):
    fields = json.loads(blend.index.encode())
    for change in ({"share": 1}, {"rows": 10**9}):
        with pytest.raises(BadMessage):
            DataIndex.decode(json.dumps(fields | {"sets": [fields["sets"][0] | change, fields["sets"][1]]}).encode())
    with pytest.raises(BadMessage, match="version 1 has"):
        DataIndex.decode(json.dumps(fields | {"version": 1}).encode())
    with pytest.raises(BadMessage, match="page does not match"):
        Dataset(blend.index, lambda _: DataPage(shards=blend.page(0, 0)[:2]).encode()).rows([(0, 0)])


def test_show_gives_the_sizes_and_marks_what_is_trained():
    records = [{"prompt": chr(65 + n) + "ay \x1b[31m[b]", "completion": "it"} for n in range(20)]
    prepared({"in.jsonl": jsonl(records)})
    shown = succeeded(waggle("data", "show", *Path().glob("*/out"), "--rows", 2))
    assert "train: 19 rows, 285 tokens, 57 trained" in shown and shown.count("ay \\x1b[31m[b]⟦it<|end|>⟧") == 2


def test_show_gives_a_blends_sets(blend):
    shown = succeeded(waggle("data", "show", "blend", "--rows", 0))
    assert f"set 2: 30% of the rows drawn, from {Dataset.open('b').index.digest[:12]}: 1,900 rows" in shown


async def test_publishing_goes_on_from_where_it_was_and_new_weights_cost_little(blend, minio, monkeypatch):
    made = minio.new_bucket()
    for name, value in made.items():
        monkeypatch.setenv(name, value)
    sent = []
    put = Bucket.put

    async def put_or_fail(bucket, name, data):
        await put(bucket, name, data)
        sent.append(name)
        if name == blend.index.sets[0].pages[2].digest:
            raise ConnectionError

    monkeypatch.setattr(Bucket, "put", put_or_fail)
    with pytest.raises(ConnectionError):
        await publish_data("blend", Storage.parse([]))
    steps = []
    url = await publish_data("blend", Storage.parse([]), report=steps.append)
    wanted = {blend.index.digest, *(path.name for path in Path("blend/shards").iterdir())}
    wanted -= {shard.digest for shard in blend.index.held_out}
    assert sorted(sent) == sorted(wanted) and {key.rpartition("/")[2] for key in minio.keys(made)} == wanted
    assert steps[-1].done == steps[-1].total
    other = mix([("a", 1), ("b", 1)], "other")
    assert await publish_data("other", Storage.parse([])) == url
    assert set(sent) - wanted == {other.digest}


def damage_a_shard(folder):
    shard = Path(folder, "shards", Dataset.open(folder).index.train[-1].digest)
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    return shard


def test_mix_names_a_shard_that_was_altered():
    lettered("a", 600), lettered("b", 600)
    with pytest.raises(WaggleError, match=f"{damage_a_shard('b')} is damaged"):
        mix([("a", 1), ("b", 1)], "out")
    assert not Path("out").exists()


def test_a_mix_that_goes_on_checks_what_it_had_copied():
    def stop(step):
        if step.stage == "Copying" and step.done:
            raise KeyboardInterrupt

    lettered("a", 600), lettered("b", 600)
    with pytest.raises(KeyboardInterrupt):
        mix([("a", 1), ("b", 1)], "out", stop)
    (copy,) = Path().glob(f".out.partial/*/shards/{(shard := Dataset.open('a').index.train[0]).digest}")
    copy.unlink()  # it is a link to the original
    copy.write_bytes(bytes(shard.size))
    mix([("a", 1), ("b", 1)], "out")
    assert Dataset.open("out").read(shard) == Dataset.open("a").read(shard)


async def test_publishing_again_mends_the_bucket_and_names_a_shard_that_was_altered_here(minio, monkeypatch):
    for name, value in minio.new_bucket().items():
        monkeypatch.setenv(name, value)
    storage = Storage.parse([])
    data = Dataset.open(lettered("a", 600))
    shard = data.index.train[0]
    await publish_data("a", storage)
    async with Bucket.open(storage, f"waggle/data/{data.index.digest}") as bucket:
        await bucket.put(shard.digest, bytes(shard.size))
        assert not await bucket.holds(shard.digest, data.read(shard))
        await publish_data("a", storage)
        assert await bucket.holds(shard.digest, data.read(shard))
    with pytest.raises(WaggleError, match=f"{damage_a_shard('a')} is damaged"):
        await publish_data("a", storage)
