"""The dshgate command."""
