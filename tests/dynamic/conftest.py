import pytest

from tests.dynamic.support import Model


@pytest.fixture
async def model(site):
    """A model at a gateway whose policy allows dynamic plugins, with no grant."""
    site.deploy({}, dynamic={"enabled": True})
    async with site.gateway() as gateway:
        made = Model.of(site, gateway)
        made.gateway = gateway
        yield made
