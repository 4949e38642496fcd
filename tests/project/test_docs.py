import re

import pytest

from jax_cutensor import accelerate, contract, explain
from jax_cutensor._algorithms import bench, xla
from jax_cutensor._primitive import placement
from jax_cutensor._program import rules
from tests.helpers import (
    ROOT,
    assert_close,
    equations,
    forget,
    operands,
    output_of,
    reference,
)

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page != TUTORIAL],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, capsys):
    for example in examples(page):
        exec(example, {})
        printed = capsys.readouterr().out
        if "print(" in example:
            assert re.search("xla|cutensor|kernel|BlockSparse", printed)


def run_the_tutorial(**environment):
    """Each block's code, the output that the page shows, and what it printed.

    It has a process of its own, so that it starts from JAX's default settings.
    """
    blocks = re.findall(
        r"```python\n([^`]*)```\n\n```text\n([^`]*)```", TUTORIAL.read_text()
    )
    codes, shown = zip(*blocks, strict=True)
    assert list(codes) == examples(TUTORIAL), "every block must show its output"
    printed = output_of("print('<end>')\n".join(codes), **environment).split("<end>")
    for code, *outputs in zip(codes, shown, printed, strict=True):
        if "timeit" in code:
            outputs = [re.sub(r"[\d.]+ ms", "some ms", text) for text in outputs]
        yield code, *(text.strip() for text in outputs)


def test_the_tutorial_shows_what_it_prints_on_a_cpu():
    for _, shown, printed in run_the_tutorial(JAX_PLATFORMS="cpu"):
        assert printed == shown


@pytest.mark.gpu
def test_the_tutorial_computes_the_same_on_a_gpu():
    for code, shown, printed in run_the_tutorial():
        if "explain(" not in code:  # That reports on the GPU at hand.
            assert printed == shown


def test_the_example_of_accelerate_leaves_no_dot(capsys):
    example, _ = examples(ROOT / "docs/accelerate.md")
    exec(example, {})
    printed = capsys.readouterr().out
    assert "cutensor_contract" in printed
    assert "dot_general" not in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(
        r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.MULTILINE
    )
    wrappers = "index.md", "CHANGELOG.md"  # Each includes a file from the root.
    assert sorted([*listed, *wrappers]) == [page.name for page in PAGES[1:]]


def test_the_manual_s_new_algorithm_needs_only_to_be_registered(
    imitation, nothing_modest, monkeypatch
):
    page = (ROOT / "docs" / "contributing.md").read_text()
    names = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    monkeypatch.setattr(placement, "DENSE", (names["SplitSum"](), *placement.DENSE))
    monkeypatch.setattr(
        bench, "_race", lambda *xs: [1.0 + 8 * (p == xla.Plan()) for p in xs[2]]
    )
    arrays = operands([(2, 2**16), (3, 2**16)], "float32")
    for _ in range(2):  # The second time, it comes from the cache.
        forget()
        (step,) = explain("ik,jk", *arrays).steps
        assert step.reason == "it measured faster than XLA"
        assert "split(256)" in step.timings_ms
    assert_close(contract("ik,jk", *arrays), reference("ik,jk", *arrays))


def test_the_manual_s_new_rule_needs_only_to_be_listed(monkeypatch):
    def scaled(x):
        return 2 * (3 * -x)

    x, names = operands([(4,)], "float64")[0], {}
    assert len(list(equations(accelerate(scaled), x))) == 3
    exec(examples(ROOT / "docs/contributing.md")[1], names)
    monkeypatch.setattr(rules, "RULES", [names["rule"], *rules.RULES])
    assert len(list(equations(accelerate(scaled), x))) == 1
    assert_close(accelerate(scaled)(x), -6 * x)
