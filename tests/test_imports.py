"""What importing the package does to a fresh process."""

import subprocess
import sys

import pytest


def test_imports_stay_light():
    script = (
        "import sys; from lightning_rotreg import rotate_filters, rotated, orthogonalize_, inspect_model\n"
        "from lightning_rotreg import OrientationEnsemble\n"
        "assert not {'lightning', 'torchmetrics'} & set(sys.modules)\n"
        "from lightning_rotreg import *\n"
        "assert not {'sklearn', 'lightning_rotreg.plots', 'lightning_rotreg.experiments'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_importing_leaves_lightnings_logging_as_the_user_set_it(namespace):
    script = (
        f"import logging, {namespace} as pl; logging.getLogger('{namespace}').setLevel(logging.ERROR)\n"
        "from lightning_rotreg import WeightRotationCallback; pl.Trainer()"
    )
    assert (
        "available"
        not in subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, text=True).stderr
    )
