"""Why a UID earns what it does, in plain words."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from template.protocol import FULL_GAIN, Receipt, Verdict
from template.spec import Spec

RECENT = 12  # rounds that are summed up
NEARLY_ALL = 0.9  # of the most rows. A miner at the largest batch may lose a last step to the deadline.
CURES = {
    Verdict.ABSENT: "Keep the miner running, and check its log for a commitment that was late or refused.",
    Verdict.UNBOUND: "Commit the peer ID of your own neuron, and make sure that it can call the validators.",
    Verdict.WITHHELD: "Open the port in --axon.port, or check --axon.external_ip and the upload speed.",
    Verdict.STALE: "The miner is behind the run. Check its log for state that it could not fetch.",
    Verdict.INVALID: "Run the current release unchanged, and check that its training loss is finite.",
    Verdict.HARMFUL: "Send the base weights minus the trained ones, trained with the spec's recipe.",
    Verdict.NO_GAIN: "Train for all of the spec's steps, with its recipe.",
    Verdict.NO_WORK: "Train on the rows that are drawn for your own hotkey, and claim only those that you trained.",
}


def _standing(last: Receipt) -> str:
    figures = f"work is {last.mean_work:.2f} of the cohort's and its gain {last.mean_gain:.2f} of the reference's"
    if last.weight:
        return f"In recent tests its {figures}. Weight follows the rows that it claims, as far as that bears them out."
    if last.proven:
        return f"Its work is proven, but pay needs some gain and a true claim: in recent tests its {figures}."
    return f"It is paid nothing until its work is proven. In recent tests its {figures}."


def recent_receipts(newest_first: Iterable[Receipt]) -> list[Receipt]:
    """The receipts of one UID that `explain` sums up, oldest first: those of its present holder, in one run."""
    unread = iter(newest_first)
    if (last := next(unread, None)) is None:
        return []
    alike = takewhile(lambda each: (each.run, each.registered_at) == (last.run, last.registered_at), unread)
    return [last, *islice(alike, RECENT - 1)][::-1]


def advice(recent: Sequence[Receipt], spec: Spec | None) -> list[str]:
    """Only what would raise its pay, from its `recent_receipts`."""
    last = recent[-1]
    verdicts = Counter(receipt.verdict for receipt in recent)
    if cures := [CURES[verdict] for verdict, _ in verdicts.most_common() if verdict in CURES]:
        return cures
    if not last.proven:
        return ["Keep training: the evidence adds up over rounds."]
    if not last.weight or last.mean_gain < FULL_GAIN:
        return [
            "Its updates gain too little for its rows. Train with the spec's recipe, and claim only what you train."
        ]
    rows = next((receipt.rows for receipt in reversed(recent) if receipt.rows), 0)
    if spec is not None and rows >= NEARLY_ALL * spec.inner.max_rows:
        return [
            f"It trains the most that the run allows, {spec.inner.max_batch} rows a step, so more speed earns no more.",
            "If its log says that it is not always busy, a second hotkey can use the rest.",
        ]
    return [
        "Train more rows in a round, up to the run's max_batch: leave --neuron.batch unset, or use a faster device."
    ]


def reasons(recent: Sequence[Receipt], spec: Spec | None) -> list[str]:
    """Paragraphs on why it is paid as it is, from its `recent_receipts`."""
    last = recent[-1]
    verdicts = Counter(receipt.verdict for receipt in recent)
    return [
        f"Round {last.round}: {last.verdict}, as {last.reason}.",
        _standing(last),
        f"Its last {len(recent)} rounds: {', '.join(f'{n} {verdict}' for verdict, n in verdicts.most_common())}.",
        *_pay_rules(spec),
    ]


def explain(receipts: Sequence[Receipt], spec: Spec | None) -> list[str]:
    """Paragraphs about a UID's present holder, from its receipts in order."""
    recent = recent_receipts(reversed(receipts))
    last = recent[-1]
    return [
        f"UID {last.uid} ({last.hotkey}) has {last.weight:.1%} of this validator's weight after round {last.round}.",
        *reasons(recent, spec),
        f"To earn more: {' '.join(advice(recent, spec))}",
    ]


def _pay_rules(spec: Spec | None) -> list[str]:
    """How the weight on chain differs from the share in a receipt, if it does."""
    if spec is None:
        return []
    scoring = spec.scoring
    rules = [f"{100 * scoring.burn:g}% of all pay is burned"] * bool(scoring.burn)
    rules += [f"no miner gets over {100 * scoring.max_share:g}% of it"] * (scoring.max_share < 1)
    return [f"That weight is its share of the work. On chain, {' and '.join(rules)}."] * bool(rules)
