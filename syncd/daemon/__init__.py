"""Wires the two pipelines together, runs them, and reports on them."""
