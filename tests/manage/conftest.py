import json

import pytest


@pytest.fixture
def empty(site):
    """A site whose policy has a comment and no plugins."""
    site.policy.write_text("# mine\nversion: 1\nworkspace: ./workspace\nplugins:\n")
    return site


@pytest.fixture
def snapshot(site):
    """What a failed command must leave as it was."""

    def take():
        files = {path.name: path.read_bytes() for path in site.folder.iterdir() if path.is_file()}
        return files, sorted(site.state.root.glob("store/*")), sorted(site.state.root.glob("staging/*"))

    return take


@pytest.fixture
def pins(site):
    return lambda: json.loads(site.lock.read_text())["plugins"]
