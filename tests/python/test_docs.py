import re
from pathlib import Path


def test_the_examples_in_the_manual_run():
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, flags=re.S)
    assert blocks
    exec("\n".join(blocks), {})
