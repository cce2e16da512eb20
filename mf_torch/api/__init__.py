"""Training from Python: `train`, `sweep` and the scikit-learn estimator."""
