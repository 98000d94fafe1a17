"""What both neurons share: start-up, following seals, building one, shutdown."""
