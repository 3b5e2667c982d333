import runpy
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the table has ops that this torch lacks")
def test_the_table_of_ops_is_current():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "ops_table.py"))
    assert script["PAGE"].read_text() == script["updated_page"](), "run python docs/ops_table.py"
