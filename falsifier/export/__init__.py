"""Labelled data from scenes."""
