"""Building a dataset, seeding it and keeping its lanes. This runs in templates and workers."""
