"""The manual's examples run, its signatures and links are true, and the notebooks execute."""

import inspect
import re
import shlex
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
from helpers import Classifier, loader, small_net

import lightning_rotreg
from lightning_rotreg import plots
from lightning_rotreg.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class LitModel(Classifier):
    def __init__(self):
        super().__init__()
        self.backbone, self.head, self.teacher = self.net[:-1], self.net[-1], small_net()
        del self.net

    def forward(self, x):
        return self.head(self.backbone(x))


def examples(page, languages="python|bash|yaml"):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.S | re.M)


@pytest.mark.filterwarnings("ignore:The orientations disagree")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    if page.name == "deployment.md":
        pytest.importorskip("onnxruntime")
    monkeypatch.setattr(sys, "argv", ["prog"])
    images = np.random.default_rng(0).integers(256, size=(30, 8, 8), dtype=np.uint8)
    np.savez("scans.npz", train_images=images, train_labels=np.arange(30) % 2)
    names = {"model": LitModel(), "LitModel": LitModel, "images": loader().dataset[:4][0], "__name__": __name__}
    names |= {"train_loader": loader(8), "test_loader": loader(8)}
    for language, text in examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "yaml":
            Path(text.split()[1]).write_text(text)
        else:
            for program, *words in map(shlex.split, text.replace("\\\n", "").splitlines()):
                assert program == "lightning-rotreg"
                main(words)


def test_the_reference_has_every_signature():
    listed = " ".join(" ".join(text for _, text in examples(ROOT / "docs" / "api.md", "text")).split())
    public = {name: getattr(module, name) for module in (lightning_rotreg, plots) for name in module.__all__}
    public |= {f"{n}.from_checkpoint": c.from_checkpoint for n, c in public.items() if hasattr(c, "from_checkpoint")}
    for name, function in public.items():
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        assert f"{name}{inspect.Signature(bare)}" in listed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(path, monkeypatch):
    if "segmentation" in path.name:
        pytest.importorskip("skimage")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    for cell in notebook.cells:
        cell.source = re.sub(r"^EPOCHS = \d+", "EPOCHS = 1", cell.source, flags=re.M)
        cell.source = cell.source.replace("range(-180, 181, 15)", "[0, 90]")
    assert pictures(nbclient.execute(notebook, timeout=600)) == stored > 0
