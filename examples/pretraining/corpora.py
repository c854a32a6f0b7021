"""Writes three small corpora as compressed shards, from text that any Python installation has."""

import argparse
import gzip
import json
import sysconfig
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics

SHARDS = 4


def manual() -> list[str]:
    """The paragraphs of Python's language reference."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return [paragraph for paragraph in paragraphs if len(paragraph) > 200]


def readmes() -> list[str]:
    """The sections of the installed packages' descriptions."""
    texts = sorted(one.read_text("METADATA") or "" for one in metadata.distributions())
    return [
        section for text in texts for section in text.partition("\n\n")[2].split("\n#") if section
    ]


def code() -> list[str]:
    """The modules of Python's library."""
    return [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def write(folder: Path, field: str, documents: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        with gzip.open(folder / f"{shard}.jsonl.gz", "wt", compresslevel=1) as file:
            file.writelines(json.dumps({field: text}) + "\n" for text in documents[shard::SHARDS])
    print(f"{folder}: {len(documents)} documents")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write(folder / "manual", "text", manual())
    write(folder / "readmes", "text", readmes())
    write(folder / "code", "content", code())


if __name__ == "__main__":
    main()
