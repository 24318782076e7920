"""Deciding which affine maps go, and where. Pure NumPy: it changes neither the graph nor the model."""

from bnfold.plan.outcome import Fold, Merge, Plan, Region, Spread, Stay
from bnfold.plan.planner import broken_norms, matches, norm_names, plan

__all__ = ["Fold", "Merge", "Plan", "Region", "Spread", "Stay", "broken_norms", "matches", "norm_names", "plan"]
