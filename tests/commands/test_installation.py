import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
SOURCES = ["setup.py", "pyproject.toml", "README.md", "nnunet_ext", "network_architectures", "trainers"]
SHOW = "import os; print(os.environ.get('nnUNet_extTrainer', ''))"


def output_of(python, code, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "nnUNet_extTrainer"} | variables
    result = subprocess.run([python, "-c", code], env=environment, cwd=cwd, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    return result.stdout.strip()


@pytest.mark.parametrize("mode", [[], ["-e"]], ids=["wheel", "editable"])
def test_the_hook_adds_the_trainers_once_and_leaves_with_the_package(tmp_path, mode):
    source = tmp_path / "my sources"
    source.mkdir()
    for name in SOURCES:
        (shutil.copytree if (PROJECT / name).is_dir() else shutil.copy)(PROJECT / name, source / name)
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "-q"]
    subprocess.run([*pip, "install", "--no-deps", *mode, source], check=True)

    folder = output_of(python, SHOW, tmp_path)
    assert Path(folder, "nnunet_ext_scanext_trainer.py").is_file()
    assert output_of(python, SHOW, tmp_path, nnUNet_extTrainer="/mine") == f"/mine{os.pathsep}{folder}"
    assert output_of(python, SHOW, tmp_path, nnUNet_extTrainer=folder) == folder
    found = "from importlib.util import find_spec as f; print(bool(f('nnunet_ext.network_architectures')))"
    assert output_of(python, found, source) == "True"
    assert output_of(python, "import importlib.util as u; print(u.find_spec('trainers'))", tmp_path) == "None"

    subprocess.run([*pip, "uninstall", "-y", "nnunet-ext"], check=True)
    assert output_of(python, SHOW, tmp_path) == ""


def test_help_imports_nothing_heavy(tmp_path):
    code = "import sys, nnunet_ext.cli.main; print({'torch', 'numpy', 'pydantic', 'nnunetv2'} & set(sys.modules))"
    assert output_of(sys.executable, code, tmp_path) == "set()"


def test_prediction_does_not_import_torchs_compiler(tmp_path):
    code = "import sys, nnunet_ext.inference; print('torch._dynamo' in sys.modules)"
    assert output_of(sys.executable, code, tmp_path) == "False"
