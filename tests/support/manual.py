"""The manual's Markdown, as blocks, tables, anchors and links."""

import re
from dataclasses import dataclass

from harness import ROOT

FENCE = re.compile(r"^( *)(```+|~~~+) *(\S*).*\n((?s:.*?))^\1\2 *$", re.MULTILINE)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


@dataclass
class Block:
    page: str
    line: int
    heading: str
    language: str
    text: str
    output: str | None = None
    """The `text` block right below it."""

    @property
    def file(self):
        """A block that begins with a comment such as `# data.py` is that file."""
        named = re.match(r"# (\w+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def parts(self):
        """The commands of a shell block, whose further lines are indented. Else the whole."""
        if self.language == "sh":
            return re.split(r"\n(?=\S)", self.text.strip())
        return [self.text]

    def __str__(self):
        return f"{self.page}:{self.line}"


class Page:
    def __init__(self, name):
        self.name, self.path = name, ROOT / name
        self.text = self.path.read_text()
        # Blanked rather than cut out, so that positions stay.
        self.prose = FENCE.sub(lambda fence: re.sub(".", " ", fence[0]), self.text)

    @property
    def blocks(self):
        blocks, end = [], 0
        for fence in FENCE.finditer(self.text):
            start, language, text = fence.start(), fence[3], fence[4]
            if language == "text" and blocks and self.text[end:start].isspace():
                blocks[-1].output = text
            else:
                line = self.text.count("\n", 0, start) + 1
                heading = HEADING.findall(self.prose[:start])[-1]
                blocks.append(Block(self.name, line, heading, language, text))
            end = fence.end()
        return blocks

    @property
    def anchors(self):
        headings = HEADING.findall(self.prose)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    @property
    def links(self):
        return re.findall(r"(?:\]\(|\b(?:src|href)=\")([^)\" ]+)", self.prose)

    def section(self, heading):
        return self.prose.split(f"\n## {heading}\n")[1].split("\n## ")[0]

    def table(self, heading, corner):
        """The rows of that section's table whose first column is headed `corner`."""
        tables = re.findall(r"(?:^\|.*\n)+", self.section(heading), re.MULTILINE)
        tables = [[cells(line) for line in table.splitlines()] for table in tables]
        return [row for table in tables if table[0][0] == corner for row in table[2:]]

    def column(self, heading, corner):
        """The second cell, without its backticks, for each name in the first."""
        rows = self.table(heading, corner)
        return {name: row[1].replace("`", "") for row in rows for name in names(row[0])}


def cells(line):
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


def names(text):
    """What stands in backticks, without any arguments."""
    return [code.partition("(")[0] for code in re.findall(r"`([^`]+)`", text)]


PAGES = {
    name: Page(name)
    for pattern in ("README.md", "docs/*.md", "examples/README.md")
    for name in sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))
}
