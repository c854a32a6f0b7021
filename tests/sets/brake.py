"""A transform with which a test makes an epoch last."""

import os
import time


def brake(sample):
    """Slow for as long as the file that `BRAKE` names exists."""
    if os.path.exists(os.environ["BRAKE"]):
        time.sleep(0.02)
    return sample
