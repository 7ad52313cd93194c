"""Read traces: as a DataFrame, a leaderboard, a comparison or a page. Nothing imports torch."""

from fibench.analysis.loading import load_traces

__all__ = ["load_traces"]
