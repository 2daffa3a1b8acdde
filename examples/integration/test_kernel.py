"""Another project's pytest file, which runs quantcheck on its kernel."""

from typing import Any

import numpy as np
import pytest

import quantcheck


def kernel(x: np.ndarray, layer: dict[str, Any]) -> np.ndarray:
    scales = np.repeat(layer["scales"], layer["group_size"], axis=1)
    return x @ (layer["q"] * scales).T


@pytest.mark.parametrize("shape", [(1, 96, 256), (33, 96, 256)])
def test_kernel(shape: tuple[int, int, int]) -> None:
    report = quantcheck.verify(kernel, format="sym4", dtype="f32", arrays="numpy", shapes=[shape])
    assert report.passed, report
