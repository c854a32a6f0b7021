"""Benchmarks of shardfeed beside its peers. `bench/run` runs them; `rows.py` lists them."""
