"""Falsify, augment, fine-tune, and falsify again."""
