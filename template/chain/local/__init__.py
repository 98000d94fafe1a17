"""A chain on loopback, behind the SDK's own `Substrate` seam."""
