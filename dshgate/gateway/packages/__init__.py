"""From a source to verified bytes in the store."""
