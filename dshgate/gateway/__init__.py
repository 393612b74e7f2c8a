"""Everything between a host and the sandboxes."""
