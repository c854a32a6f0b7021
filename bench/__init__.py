"""Benchmarks of shardfeed beside its peers. `bench/run` runs them; `rows.py` lists them."""

import os
import warnings
from pathlib import Path

# The environment, the data sets and the results.
DATA = Path(__file__).parent / ".data"

# A row that measures the cache names its own.
os.environ["SHARDFEED_CACHE_DIR"] = "none"

# The straggler has more workers than there are CPUs, on purpose.
warnings.filterwarnings("ignore", "This DataLoader will create")
# Peers lend read-only memory, and the consumer only reads.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")
