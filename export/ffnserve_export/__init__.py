"""Turns PyTorch blocks into verified model folders."""

from .exporter import export

__all__ = ["export"]
