"""A validator's metrics on the subnet's other neurons, and on its own weights."""

from collections.abc import Collection, Mapping, Sequence

from prometheus_client import CollectorRegistry, Gauge

from template.metagraph import Metagraph
from template.protocol import Receipt

BY_UID = {
    "miner_weight": "Its share in this validator's last receipt",
    "miner_gain": "Its recent gain, where the reference's is 1",
    "miner_work": "Its recent work, where the cohort's is 1",
    "miner_proven": "1 if its work is proven",
    "miner_merged": "1 if its update is in the last seal's roster",
    "miner_incentive": "Its share of what the chain paid miners in the last epoch",
}


class SubnetMetrics:
    """Each is replaced whole, so a UID that has gone leaves no figure behind. A miner sets none."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, namespace="waggle", registry=registry)

        self._by_uid = {name: gauge(name, text, "uid") for name, text in BY_UID.items()}
        self._verdicts = gauge("miner_verdict", "1 for its verdict in the last round", "uid", "verdict")
        self._roster = gauge("roster", "Updates in the last round's average", "role")
        self._on_chain = gauge("chain_weight", "This validator's weight on it, as last read from the chain", "uid")
        self._age = gauge("weights_age_blocks", "Since the chain last took this validator's weights", "role")

    def report_miners(
        self, receipts: Sequence[Receipt], roster: Collection[int], metagraph: Metagraph, hotkey: str
    ) -> None:
        for gauge in (*self._by_uid.values(), self._verdicts):
            gauge.clear()
        incentives = {neuron.uid: neuron.incentive for neuron in metagraph.neurons}
        for r in receipts:
            figures = (r.weight, r.mean_gain, r.mean_work, r.proven, r.uid in roster, incentives.get(r.uid, 0.0))
            for gauge, value in zip(self._by_uid.values(), figures, strict=True):
                gauge.labels(r.uid).set(value)
            self._verdicts.labels(r.uid, r.verdict).set(1)
        self._roster.labels("validator").set(len(roster))
        if (me := metagraph.find(hotkey)) is not None:
            self._age.labels("validator").set(max(0, metagraph.block - me.weights_set_at))

    def report_chain_weights(self, weights: Mapping[int, float]) -> None:
        self._on_chain.clear()
        for uid, weight in weights.items():
            self._on_chain.labels(uid).set(weight)
