"""`connect`, `load` and the `Loader` that they return. This runs in the trainer."""
