import tempfile

import numpy as np
import pytest


@pytest.fixture
def frames():
    """Three 96x48 frames: a red block at (8, 12, 40, 28), nothing, and one at (48, 20, 88, 44)."""
    images = np.zeros((3, 48, 96, 3), np.uint8)
    images[0, 12:28, 8:40, 0] = images[2, 20:44, 48:88, 0] = 255
    return images


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    """Redirect the frames that the preflight writes to `tmp_path`."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
