"""The manual's pages, each split into its prose and its blocks of code.

A block opens with a fence, which gives its language and then any of these words:

    needs=A,B   The block is skipped unless all of these are here. machine.py has the names.
    slow        It is skipped unless QUANTCHECK_MANUAL_SLOW is set.
    status=N    It must end with this exit status, not with 0.
    build       It runs in the build folder.
    checkout    It runs in a copy of the sources, with a new Python environment.
    file=NAME   It is saved under this name, for a later block of the page to use.
    from=PATH   It quotes a file that CI or another test runs, and must match that file.

Blocks of `sh` and `python` are run, and those of `c` are compiled, and run if they have a `main`.
A page's blocks share one folder. `text output` is what the block before it printed, with `...` for
whatever is left out. `text formula`, like an indented block, is arithmetic and not code.
"""

import dataclasses
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", "CHANGELOG.md"]
PAGES += sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))

FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1 *$", re.MULTILINE | re.DOTALL)
INDENTED = re.compile(r"(?<=\n\n)(?:(?: {4}|\t).*\n)+")
RUN_WORDS = {"needs=", "slow", "status="}
# The words that each language takes, unless its block is a file or a quotation.
WORDS = {"sh": RUN_WORDS | {"build", "checkout"}, "python": RUN_WORDS, "c": RUN_WORDS}
FILE_LANGUAGES = {*WORDS, "cmake", "cuda", "json", "make", "text"}


@dataclasses.dataclass
class Block:
    page: str
    line: int
    fence: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def language(self):
        return self.fence.partition(" ")[0]

    @property
    def words(self):
        return dict(word.partition("=")[::2] for word in self.fence.split()[1:])

    @property
    def kind(self):
        """How the block is tested: run, file, from, output or formula. None if it is unknown."""
        words = {"".join(word.partition("=")[:2]) for word in self.fence.split()[1:]}
        if words in ({"file="}, {"from="}) and self.language in FILE_LANGUAGES:
            return words.pop().rstrip("=")
        if words in ({"output"}, {"formula"}) and self.language == "text":
            return words.pop()
        if self.language in WORDS and words <= WORDS[self.language]:
            return "run"
        return None


def prose_of(markdown):
    """The text without its fenced blocks, but with as many lines."""
    return FENCED.sub(lambda match: "\n" * match[0].count("\n"), markdown)


def blocks_of(markdown, page=""):
    prose = prose_of(markdown)
    found = [
        (markdown.count("\n", 0, match.start()), match[2].strip(), match[3])
        for match in FENCED.finditer(markdown)
    ]
    found += [
        (prose.count("\n", 0, match.start()), "text formula", match[0])
        for match in INDENTED.finditer(prose)
    ]
    return [Block(page, n + 1, fence, textwrap.dedent(text)) for n, fence, text in sorted(found)]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def first_missing_line(excerpt, whole):
    """The first line of the excerpt that `whole` lacks after the lines before it, or None.

    Spacing and line breaks do not count, and `...` stands for any text.
    """
    rest = " ".join(whole.split())
    for line in excerpt.splitlines():
        for piece in line.split("..."):
            piece = " ".join(piece.split())
            if piece not in rest:
                return line
            rest = rest[rest.index(piece) + len(piece) :]
    return None
