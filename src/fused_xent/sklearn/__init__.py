"""Softmax regression as a scikit-learn classifier."""

from fused_xent.sklearn._estimator import SoftmaxRegression

__all__ = ["SoftmaxRegression"]
