"""Loads users' models, and adapts their inputs and outputs."""
