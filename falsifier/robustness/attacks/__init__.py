"""Methods that look for a counterexample."""
