"""Maps the source folders into one package and installs the hook that lets nnU-Net find the trainers."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# Users give these names to their own folders too, so neither is installed at the top level.
NESTED = ["network_architectures", "trainers"]

# Python runs this line at every start: it imports nothing new, cannot raise, and adds the folder once.
HOOK = (
    "import os, sys; (lambda os, known, found: found and found[0] not in known and os.environ.update("
    "nnUNet_extTrainer=os.pathsep.join([*filter(None, known), found[0]])))("
    "os, os.environ.get('nnUNet_extTrainer', '').split(os.pathsep), list(filter(os.path.isdir, {candidates})))\n"
)
INSTALLED_CANDIDATES = (
    "(lambda join, roots: [join(r, 'nnunet_ext', 'trainers') for r in roots])(os.path.join, sys.path)"
)


class BuildWithTrainerHook(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            target = Path(self.get_finalized_command("install").install_lib)
            candidates = ascii([str(Path(__file__).resolve().parent / "trainers")])
        else:
            target, candidates = Path(self.build_lib), INSTALLED_CANDIDATES
        target.mkdir(parents=True, exist_ok=True)
        (target / "nnunet_ext_trainers.pth").write_text(HOOK.format(candidates=candidates))


setup(
    packages=[
        *find_packages(include=["nnunet_ext*"]),
        *(f"nnunet_ext.{name}" for name in find_packages(include=[f"{folder}*" for folder in NESTED])),
    ],
    package_dir={"nnunet_ext": "nnunet_ext", **{f"nnunet_ext.{folder}": folder for folder in NESTED}},
    package_data={
        "nnunet_ext": ["py.typed"],
        "nnunet_ext.data": ["*.json"],
        "nnunet_ext.evaluation.report": ["*.html"],
    },
    cmdclass={"build_py": BuildWithTrainerHook},
)
