"""A subnet under faults: as real processes, or as a simulation."""
