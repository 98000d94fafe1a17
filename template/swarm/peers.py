"""The peer-ID-to-UID map."""

from template.errors import BadMessage
from template.metagraph import Metagraph
from template.protocol import Binding
from template.swarm.identity import check_binding


class PeerMap:
    """Holds one binding for each registered hotkey, so strangers cannot make it grow."""

    def __init__(self, netuid: int, metagraph: Metagraph) -> None:
        self._netuid = netuid
        self._peer_ids: dict[str, str] = {}
        self.update(metagraph)

    def update(self, metagraph: Metagraph) -> None:
        self._uids = {neuron.hotkey: neuron.uid for neuron in metagraph.neurons}
        self._peer_ids = {hotkey: peer_id for hotkey, peer_id in self._peer_ids.items() if hotkey in self._uids}

    def admit(self, binding: Binding, peer_id: str) -> None:
        """Take a binding that arrived from `peer_id`. Raises BadMessage."""
        check_binding(binding, self._netuid, peer_id)
        if binding.signer not in self._uids:
            raise BadMessage(f"the hotkey {binding.signer} is not registered")
        self._peer_ids[binding.signer] = peer_id

    def is_bound(self, hotkey: str, peer_id: str) -> bool:
        return self._peer_ids.get(hotkey) == peer_id

    def uid(self, peer_id: str) -> int | None:
        return next((self._uids[hotkey] for hotkey, bound in self._peer_ids.items() if bound == peer_id), None)

    def name(self, peer_id: str) -> str:
        uid = self.uid(peer_id)
        return f"a peer with no UID ({peer_id})" if uid is None else f"UID {uid}"
