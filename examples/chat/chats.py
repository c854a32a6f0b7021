"""Writes chats as JSON Lines. The assistant's answers are the docstrings of Python's library."""

import argparse
import importlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path

MODULES = "builtins functools itertools json math operator os random re shutil statistics time"


def chats() -> Iterator[list[dict[str, str]]]:
    for module in MODULES.split():
        for name, function in inspect.getmembers(importlib.import_module(module), callable):
            if not name.startswith("_") and (text := inspect.getdoc(function)):
                yield [
                    {"role": "user", "content": f"What does {module}.{name} do?"},
                    {"role": "assistant", "content": " ".join(text.split("\n\n")[0].split())},
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    lines = (json.dumps({"messages": messages}) + "\n" for messages in chats())
    parser.parse_args().file.write_text("".join(lines))


if __name__ == "__main__":
    main()
