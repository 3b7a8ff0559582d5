"""Prediction with any nnU-Net model, in bounded memory."""

from .predictor import Predictor

__all__ = ["Predictor"]
