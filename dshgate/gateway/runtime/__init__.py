"""Running plugins: their sandboxes, and the one path that every call takes."""
