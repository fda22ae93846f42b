import re
from pathlib import Path

import pytest

pytest.importorskip("torch")

PAGE = (Path(__file__).parents[3] / "docs" / "migration.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
IMPORTS = re.findall(r"^\+(from .*)", PAGE, re.MULTILINE)


def test_every_import_and_example_runs():
    assert len(EXAMPLES) == 3 and len(IMPORTS) == 4
    for code in (*IMPORTS, *EXAMPLES):
        exec(code, {})
