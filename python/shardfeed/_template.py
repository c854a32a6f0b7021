"""What the server runs to get a template process for a Python source."""

import sys

# Imported before any fork, so that no worker has to.
from shardfeed import _columns, _dataset, _native  # noqa: F401

if __name__ == "__main__":
    # The dataset's module may parse the command line when it is imported.
    control = int(sys.argv.pop())
    _native.template(control)
