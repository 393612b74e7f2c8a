"""Run DeepSeek Harness plugins without trusting them."""

__version__ = "0.1.0"
