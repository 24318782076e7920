"""What a fold did, as data, and as a table, JSON or a page."""

from bnfold.report.build import build_report
from bnfold.report.data import ChannelSpread, Kept, Layer, Merged, Removed, Report

__all__ = ["ChannelSpread", "Kept", "Layer", "Merged", "Removed", "Report", "build_report"]
