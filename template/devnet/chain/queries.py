"""The ledger in the shapes that the real chain's storage and runtime API decode to."""

from collections import defaultdict
from typing import Any

from template.devnet.chain.epoch import Pay
from template.devnet.chain.ledger import Ledger, Rejected

POOL = 10**15  # rao of the subnet's token
GENESIS_MS = 1_700_000_000_000


def _pays(ledger: Ledger, block: int) -> list[Pay]:
    return [ledger.facts[block].pay.get(slot.hotkey, Pay()) for slot in ledger.history[block]]


def query(ledger: Ledger, name: str, params: list[Any], block_hash: str | None) -> Any:
    block, slots = ledger.at(block_hash)
    rules = ledger.rules
    if name == "Uids":
        return next((uid for uid, slot in enumerate(slots) if slot.hotkey == params[1]), None)
    if name == "Weights":
        return slots[params[1]].weights if params[1] < len(slots) else ()
    if name == "NextKey":
        return ledger.shield_key(block).hex()
    if name == "Events":
        event = {"module_id": "SubtensorModule", "event_id": "WeightsSet"}
        return [{"event": event | {"attributes": [rules.netuid, uid]}} for uid in ledger.facts[block].weights_set]
    if name == "ValidatorTrust":
        return [int(pay.vtrust * 65535) for pay in _pays(ledger, block)]
    values = {
        "BlocksSinceLastStep": block % rules.tempo,
        "Burn": rules.burn,
        "CollateralLockShare": 0,
        "CommitRevealWeightsEnabled": rules.commit_reveal,
        "FirstEmissionBlockNumber": 0 if rules.started else None,
        "ImmunityPeriod": rules.immunity,
        "LastEpochBlock": block - block % rules.tempo,
        "LastUpdate": [slot.last_update for slot in slots],
        "MaxAllowedUids": rules.max_uids,
        "MaxWeightsLimit": 65535,
        "MinAllowedWeights": rules.min_weights,
        "PendingEpochAt": 0,
        "RevealPeriodEpochs": rules.reveal_epochs,
        "ServingRateLimit": rules.serving_interval,
        "SubnetEpochConsensus": "Yuma",
        "SubnetEpochIndex": block // rules.tempo,
        "Tempo": rules.tempo,
        "WeightsSetRateLimit": rules.weights_interval,
        "WeightsVersionKey": rules.weights_version,
    }
    if name not in values:
        raise Rejected(f"StorageFunctionNotFound: the local chain has no {name}")
    return values[name]


def query_batch(ledger: Ledger, name: str, param_sets: list[list[Any]], block_hash: str | None) -> list[Any]:
    if name != "CommitmentOf":
        return [query(ledger, name, params, block_hash) for params in param_sets]
    stored = {(ledger.rules.netuid, slot.hotkey): slot.commitment for slot in ledger.at(block_hash)[1]}
    return [stored.get((netuid, hotkey)) for netuid, hotkey in param_sets]


def _hidden_weights(ledger: Ledger, block: int) -> list[tuple[int, Any]]:
    """By epoch, with no ciphertext and no round of the beacon."""
    epochs = defaultdict(list)
    for commit in ledger.facts[block].timelocked:
        epochs[commit.committed_at // ledger.rules.tempo].append((commit.hotkey, commit.committed_at, "0x", 0))
    return list(epochs.items())


def query_map(ledger: Ledger, name: str, params: list[Any], block_hash: str | None) -> list[tuple[Any, Any]]:
    slots = ledger.at(block_hash)[1] if params == [ledger.rules.netuid] else ()
    if name == "TimelockedWeightCommits":
        return _hidden_weights(ledger, ledger.at(block_hash)[0]) if slots else []
    if name == "CommitmentOf":
        return [(slot.hotkey, slot.commitment) for slot in slots if slot.commitment]
    if name == "Weights":
        return [(uid, slot.weights) for uid, slot in enumerate(slots) if slot.weights]
    raise Rejected(f"StorageFunctionNotFound: the local chain has no {name}")


def runtime_call(ledger: Ledger, name: str, params: list[Any], block_hash: str | None) -> dict[str, Any] | None:
    if name != "get_metagraph":
        raise Rejected(f"MethodNotFound: the local chain has no {name}")
    block, slots = ledger.at(block_hash)
    rules = ledger.rules
    if params != [rules.netuid]:
        return None
    owner = ledger.owner_at(block)
    pays = _pays(ledger, block)
    return {
        "netuid": rules.netuid,
        "block": block,
        "tempo": rules.tempo,
        "last_step": block - block % rules.tempo,
        "blocks_since_last_step": block % rules.tempo,
        "owner_hotkey": owner,
        "owner_coldkey": slots[0].coldkey,
        "network_registered_at": 0,
        "tao_in": round(rules.price * POOL),
        "alpha_in": POOL,
        "num_uids": len(slots),
        "max_uids": rules.max_uids,
        "hotkeys": [slot.hotkey for slot in slots],
        "coldkeys": [slot.coldkey for slot in slots],
        "axons": [slot.axon for slot in slots],
        "validator_permit": [slot.permit for slot in slots],
        "last_update": [slot.last_update for slot in slots],
        "block_at_registration": [slot.registered_at for slot in slots],
        "total_stake": [slot.stake for slot in slots],
        "incentives": [int(pay.incentive * 65535) for pay in pays],
        "emission": [pay.emission for pay in pays],
    }


def get_block(ledger: Ledger, block: int) -> dict[str, Any] | None:
    """Headers outlive the state that is pruned."""
    if not 0 <= block <= ledger.head:
        return None
    now = GENESIS_MS + round(block * ledger.rules.block_time * 1000)
    stamp = {"call": {"call_module": "Timestamp", "call_args": [{"value": now}]}}
    return {"header": {"number": block, "hash": ledger.hash_of(block)}, "extrinsics": [stamp]}
