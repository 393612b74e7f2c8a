"""HologramAgent (HA) as a host: the `dshplgadapter` plugin and the bundle that installs it."""
