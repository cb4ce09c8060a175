"""Regression suites: counterexamples kept as tests. docs/suites.md is the manual.

This file imports nothing, because pytest loads the plugin here at the start of every session.
"""
