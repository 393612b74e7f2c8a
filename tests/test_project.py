"""What the project says of itself holds: mutants still apply, and the docs name things that exist."""

import re

import pytest

from tests.mutants.run import edits, mutants
from tests.support.site import REPOSITORY

DOCS = sorted(
    [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), REPOSITORY / "tests/security/README.md"]
)
TEST_FILES = [path for path in REPOSITORY.glob("tests/**/test_*.py") if "node_modules" not in path.parts]
TESTS = {path: set(re.findall(r"def (test_\w+)", path.read_text())) for path in TEST_FILES}


def test_every_mutant_still_applies_and_names_real_tests():
    stale = []
    for mutant in mutants():
        applies = all(
            (REPOSITORY / edit["file"]).read_text().count(edit["old"]) == 1 for edit in edits(mutant)
        )
        ids = [test.partition("[")[0].partition("::") for test in mutant["tests"]]
        named = all(
            TESTS.get(REPOSITORY / file) and (not name or name in TESTS[REPOSITORY / file])
            for file, _, name in ids
        )
        stale += [mutant["name"]] * (not (applies and named))
    assert stale == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", DOCS, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    known = {path.name for path in TESTS}.union(*TESTS.values())
    assert set(re.findall(r"`(test_[\w.]+)`", text)) <= known
