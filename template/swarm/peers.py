"""The peer-ID-to-UID map."""

from contextlib import suppress

from template.errors import BadMessage
from template.metagraph import Metagraph
from template.protocol import Binding, Commitment, Peer
from template.swarm.identity import check_binding


class PeerMap:
    """Holds one binding for each registered hotkey, so strangers cannot make it grow."""

    def __init__(self, netuid: int, metagraph: Metagraph) -> None:
        self._netuid = netuid
        self._bindings: dict[str, Binding] = {}  # by hotkey
        self.update(metagraph)

    def update(self, metagraph: Metagraph) -> None:
        self._uids = {neuron.hotkey: neuron.uid for neuron in metagraph.neurons}
        self._bindings = {hotkey: binding for hotkey, binding in self._bindings.items() if hotkey in self._uids}
        self._by_peer_id = {binding.peer_id: binding for binding in self._bindings.values()}
        self.listed: dict[str, Peer] = {}  # what commitments claim, which proves nothing; by peer ID
        for neuron in metagraph.neurons:
            with suppress(BadMessage):
                peer_id = Commitment.decode(neuron.commitment or b"").peer_id
                self.listed.setdefault(peer_id, Peer(uid=neuron.uid, peer_id=peer_id, address=neuron.address))

    def admit(self, binding: Binding, peer_id: str) -> None:
        """Take a binding that arrived from `peer_id`. Raises BadMessage."""
        check_binding(binding, self._netuid, peer_id)
        if binding.signer not in self._uids:
            raise BadMessage(f"the hotkey {binding.signer} is not registered")
        if former := self._bindings.get(binding.signer):
            self._by_peer_id.pop(former.peer_id, None)
        self._bindings[binding.signer] = self._by_peer_id[peer_id] = binding

    def is_bound(self, hotkey: str, peer_id: str) -> bool:
        return hotkey in self._bindings and self._bindings[hotkey].peer_id == peer_id

    def is_known(self, peer_id: str) -> bool:
        """Whether a registered hotkey stands behind it, bound or not. There is at most one such peer for each."""
        return peer_id in self._by_peer_id or peer_id in self.listed

    def uid(self, peer_id: str) -> int | None:
        return self._uids[binding.signer] if (binding := self._by_peer_id.get(peer_id)) else None

    def bucket(self, peer_id: str) -> str | None:
        return binding.bucket if (binding := self._by_peer_id.get(peer_id)) else None

    def name(self, peer_id: str) -> str:
        uid = self.uid(peer_id)
        return f"a peer with no UID ({peer_id})" if uid is None else f"UID {uid}"
