import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/reference.md",
        "docs/networks.md",
        "docs/devices.md",
        "docs/sparse.md",
    ],
)
def test_the_examples_run(page, capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for example in examples:
        exec(example, {})
    assert re.search("xla|cutensor|kernel|BlockSparse", capsys.readouterr().out)
