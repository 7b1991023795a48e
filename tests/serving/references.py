"""Trained models from tests/fixtures, and their reference engines' answers."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pytest
from numpy.typing import NDArray
from processes import ROOT

Tensors = dict[str, NDArray[Any]]

DATA = Path(os.environ.get("VKSERVE_DATA") or ROOT.parent / "shared" / "data")
# These fixtures are made from files of the outside test data.
FROM_OUTSIDE_DATA = {"ultraface", "ncnn-nanodet"}


def fixture_folder(name: str) -> Path:
    """Finds a fixture, or skips the test. The reasons are those that the Rust tests give."""
    if name in FROM_OUTSIDE_DATA and not (DATA / "models").exists():
        pytest.skip("needs the outside test data in VKSERVE_DATA")
    fixtures = os.environ.get("VKSERVE_FIXTURES")
    if not fixtures or not (Path(fixtures) / name).exists():
        pytest.skip("needs the generated fixtures")
    return Path(fixtures) / name


def copy_model(name: str, repository: Path) -> None:
    """Copies a fixture's model into a repository, in Triton's layout."""
    files = fixture_folder(name).glob("model.*")
    version = repository / name / "1"
    version.mkdir(parents=True)
    for file in files:
        shutil.copy(file, version)


@dataclass(frozen=True)
class Case:
    model: str
    name: str

    def __str__(self) -> str:
        return f"{self.model}-{self.name}"

    def inputs(self) -> Tensors:
        return self.read("inputs")

    def outputs(self) -> Tensors:
        return self.read("outputs")

    def read(self, side: str) -> Tensors:
        folder = fixture_folder(self.model) / self.name / side
        return {unquote(file.stem): np.load(file) for file in folder.iterdir()}

    def assert_matches(self, outputs: Tensors) -> None:
        """The tolerance is that of tests/models for f32."""
        reference = self.outputs()
        assert outputs.keys() == reference.keys()
        for name, expected in reference.items():
            actual = outputs[name]
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected), name


TRANSFORMER = Case("minilm", "batch3-length11")
CONVOLUTIONAL = Case("ocr-detector", "batch3")
# These cases are quick on a CPU.
CASES = [
    Case("minilm", "batch1-length11"),
    TRANSFORMER,
    CONVOLUTIONAL,
    Case("ultraface", "batch1"),
    Case("ncnn-nanodet", "1x96x128"),
    Case("ncnn-nanodet", "3x64x64"),
]
