"""Estimate the times of shapes that were never run. Fitting needs the `predict` extra."""

from fibench.analysis.prediction.estimates import Accuracy, Estimate, Prediction, Step
from fibench.analysis.prediction.predictor import Predictor, predict, predict_step

__all__ = ["Accuracy", "Estimate", "Prediction", "Predictor", "Step", "predict", "predict_step"]
