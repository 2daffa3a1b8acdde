"""Every link of the manual leads somewhere, and so does every mention of a page in the sources."""

import collections
import re

import pages
import pytest
from pages import ROOT

LINK = re.compile(r"\]\(([^)]*)\)|^\[[^]]+\]: *(\S+)", re.MULTILINE)
SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh", ".py", ".sh", ".am"}


def anchors_of(markdown):
    """As GitHub makes them from the headings, with a number after each repeat."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ +(.*)", pages.prose_of(markdown), re.MULTILINE):
        text = re.sub(r"\]\([^)]*\)", "", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", text).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links_of(page):
    """The file and the anchor of each link that stays in the repository."""
    prose = re.sub(r"`[^`]*`", "code", pages.prose_of(pages.read(page)))
    for match in LINK.finditer(prose):
        path, _, anchor = (match[1] or match[2] or "nowhere").partition("#")
        if not path.startswith("https://"):
            yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


def resolves(path, anchor):
    return path.exists() and (not anchor or anchor in anchors_of(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", pages.PAGES)
def test_links_and_anchors_resolve(page):
    broken = [f"{path}#{anchor}" for path, anchor in links_of(page) if not resolves(path, anchor)]
    assert not broken, "\n".join(broken)


def test_the_readme_leads_to_every_page():
    reached, waiting = set(), {"README.md"}
    while waiting:
        reached.add(page := waiting.pop())
        targets = {path for path, _ in links_of(page)}
        waiting |= {other for other in pages.PAGES if ROOT / other in targets} - reached
    assert reached == set(pages.PAGES)


def test_the_sources_name_only_pages_that_exist():
    folders = {
        path.split("/")[0] for path in re.findall(r"include (\S+)", pages.read("Makefile.am"))
    }
    mentions = [
        (source, page, anchor)
        for folder in folders | {"include"}
        for source in (ROOT / folder).rglob("*")
        if source.suffix in SOURCE_SUFFIXES and source.is_file()
        for page, anchor in re.findall(
            r"\b(docs/[\w/-]+\.md)#?([\w-]*)", source.read_text(errors="replace")
        )
    ]
    assert mentions
    broken = [f"{source}: {page}" for source, page, at in mentions if not resolves(ROOT / page, at)]
    assert not broken, "\n".join(broken)


def test_anchors_are_spelled_as_on_github():
    markdown = "# GPTQ's `g_idx`: [a](b.md)\n```sh\n# comment\n```\n## Limits\n## Limits\n"
    assert list(anchors_of(markdown)) == ["gptqs-g_idx-a", "limits", "limits-1"]


def test_the_guide_is_short():
    assert len(pages.read("docs/guide.md").split()) < 4000
