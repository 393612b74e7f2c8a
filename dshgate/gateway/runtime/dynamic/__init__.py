"""Plugins that the model writes: each runs in its own sandbox, and only once the deployer approves."""
