import re

import pytest

from nnunet_ext.core.errors import InputError
from support.workspace import Workspace, call


def test_the_demo_learns_and_reports(tmp_path):
    output = Workspace(tmp_path).run("nnunet-ext", "demo", "-o", tmp_path / "demo").stdout
    scores = re.findall(r"(SCANeXt|3DTU) +organ ([\d.]+) +lesion ([\d.]+)", output)
    assert [name for name, *_ in scores] == ["SCANeXt", "3DTU"]
    assert min(float(dice) for _, *row in scores for dice in row) > 0.7
    page = (tmp_path / "demo/report/report.html").read_text()
    assert (page.count("<figcaption>Among the worst"), "Learning curves" in page, "not shown" in page) == (
        5,
        True,
        False,
    )
    assert [path.name for path in tmp_path.iterdir()] == ["demo"]


def test_the_demo_keeps_out_of_a_folder_in_use(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        call("nnunet-ext", "demo", "-o", tmp_path)
