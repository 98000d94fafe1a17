"""The miner and the validator: one round loop each."""
