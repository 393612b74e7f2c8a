import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.isolation import enter_private_network
from tests.support.site import Site

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    enter_private_network()


def pytest_collection_modifyitems(config, items):
    impossible = set()
    if os.geteuid() != 0:
        impossible.add("root")
    if not os.environ.get("CI") and importlib.util.find_spec("prctl") is None:
        impossible.add("witness")
    left_out = [item for item in items if any(map(item.get_closest_marker, impossible))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"a skipped test proves nothing: {report.longrepr}"
    return report


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A deployer's folders, with this process's environment pointed at them."""
    made = Site(tmp_path)
    for name in ("DSHGATE_POLICY", "DSHGATE_TRUST", "DSH_HOME", "HTTPS_PROXY", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(made.home))
    monkeypatch.setenv("DSHGATE_HOME", str(made.state.root))
    return made
