"""The entry point of a template that is a new interpreter."""

import sys

from shardfeed import _native


def main() -> None:
    # The dataset's module may parse the command line when it is imported.
    _native.template(int(sys.argv.pop()))


if __name__ == "__main__":
    main()
