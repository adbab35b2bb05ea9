from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from gigamil.jobs import pipeline
from support.tracked import train_here


@pytest.fixture
def without_ray(monkeypatch):
    """For tests of what a run computes. Those under integration/ have the real Ray and MLflow."""
    train_here(monkeypatch)
    monkeypatch.setattr(pipeline, "tracking", lambda *_: nullcontext(Mock()))
