"""The protocols that agent hosts speak."""
