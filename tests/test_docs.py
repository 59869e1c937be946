"""A page's `python` blocks run in order in one new interpreter. `py` blocks are only compiled."""

import ast
import pathlib
import re

import pytest

from harness import ROOT, python, run_command

PAGES = sorted([*pathlib.Path(ROOT).glob("*.md"), *pathlib.Path(ROOT).glob("docs/*.md")])
ON_LOOPBACK = """
import atexit, contextlib, loopback_ray
stack = contextlib.ExitStack()
atexit.register(stack.close)
stack.enter_context(loopback_ray.loopback_environment())
import os; os.environ["RAY_ADDRESS"] = "local"
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_runs(page, request, tmp_path):
    source = "\n".join(blocks(page, "python"))
    if "import ray" in source:
        request.getfixturevalue("ray_installed")
        source = ON_LOOPBACK + source
    run_command(python(source), cwd=tmp_path, timeout=280)


def test_sketches_compile_and_links_lead_somewhere():
    assert len(PAGES) > 10
    for page in PAGES:
        for block in blocks(page, "py"):
            compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"
