"""Samples to table, as a pure function: propose a plan from the search's rounds, then judge it on fresh ones."""
