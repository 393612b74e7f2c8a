"""Where a plugin runs: the trusted jail, and the untrusted sidecar inside it."""
