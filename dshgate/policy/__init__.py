"""The policy format and its decisions. Pure: text in, values out."""
