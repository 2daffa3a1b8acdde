import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["python.md", "activations.md"])
def test_the_examples_in_the_manual_run(name):
    page = (Path(__file__).parents[2] / "docs" / name).read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, flags=re.S)
    assert blocks
    exec("\n".join(blocks), {})
