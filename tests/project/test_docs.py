"""The generated reference agrees with the code, and the docs' links lead somewhere."""

import functools
import re

from markdown_it import MarkdownIt

from docs.generate import pages
from harness import ROOT

MARKDOWN = MarkdownIt().enable("table")


def test_the_generated_pages_agree_with_the_code():
    for page, text in pages().items():
        assert page.read_text("utf-8").splitlines() == text.splitlines(), "run: make docs"


@functools.cache
def anchors(page):
    """A code host keeps a heading's letters, digits and hyphens, and turns spaces into hyphens."""
    tokens = MARKDOWN.parse(page.read_text("utf-8"))
    titles = [tokens[at + 1].content for at, one in enumerate(tokens) if one.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for token in MARKDOWN.parse(page.read_text("utf-8")):
        for child in token.children or ():
            link = child.attrs.get("href") or child.attrs.get("src")
            if link and "://" not in link:
                path, _, anchor = link.partition("#")
                target = page.parent / path if path else page
                if not target.exists() or (anchor and anchor not in anchors(target.resolve())):
                    yield link


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`, c\n\n[1](#a-b-c) [2](a.md#a) [3](b.md) ![4](c.png) `[5](d.md)`")
    assert list(broken_links(page)) == ["a.md#a", "b.md", "c.png"]


def test_every_link_leads_to_a_file_and_a_heading():
    found = [*ROOT.glob("*.md"), *ROOT.glob("[!.]*/**/*.md")]
    assert ROOT / "docs/reference/README.md" in found
    broken = [f"{page.relative_to(ROOT)}: {link}" for page in found for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("[!.]*/*.py"), *ROOT.glob("experiments/*.yml")]
    named = {one for file in files for one in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [one for one in named if not (ROOT / one).exists()] == []
