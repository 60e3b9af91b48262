"""faiss is never loaded beside torch on macOS, where their two OpenMP runtimes abort."""

from types import SimpleNamespace

import numpy as np
import pytest

from models.base import ann_index


@pytest.mark.parametrize(("platform", "expected"), [("linux", True), ("darwin", False)])
def test_stored_index_is_unused_on_macos(monkeypatch, platform, expected):
    monkeypatch.setattr(ann_index, "sys", SimpleNamespace(platform=platform))
    item_index = ann_index.ItemIndex()
    item_index.tables = {"faiss": np.zeros(1, np.uint8)}
    assert (ann_index.has_faiss(), item_index.is_usable) == (expected, expected)
