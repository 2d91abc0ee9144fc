"""Faults that several of the fuzz tests plant in the product."""

import pytest

from quantmesh_loader.readers.gguf import tensors as gguf_tensors
from quantmesh_loader.settings import Settings


@pytest.fixture
def unchecked_numbers(monkeypatch):
    """Makes `Settings.number` give whatever value a file holds."""
    checked = Settings.number

    def unchecked(settings, key, default=None):
        return settings.values[key] if key in settings else checked(settings, key, default)

    monkeypatch.setattr(Settings, "number", unchecked)


@pytest.fixture
def gguf_offsets_unchecked(monkeypatch):
    """Lets a GGUF file's tensors end beyond the end of the file."""
    monkeypatch.setattr(gguf_tensors, "_refuse_truncation", lambda *_: None)
