"""Estimate the times of shapes that were never run. Fitting needs the `predict` extra."""

from fibench.analysis.prediction.predictor import Predictor, predict, predict_step
from fibench.analysis.prediction.results import Accuracy, Estimate, Prediction, Step

__all__ = ["Accuracy", "Estimate", "Prediction", "Predictor", "Step", "predict", "predict_step"]
