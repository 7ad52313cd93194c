"""Read traces: as a DataFrame, a leaderboard, a comparison or a page. Nothing imports torch."""

from fibench.analysis.comparison import Comparison, compare, remeasure
from fibench.analysis.counting import latest
from fibench.analysis.leaderboard import Report, rank
from fibench.analysis.loading import load_traces
from fibench.analysis.profiles import load_profiles
from fibench.analysis.sources import BadLineWarning

__all__ = [
    "BadLineWarning",
    "Comparison",
    "Report",
    "compare",
    "latest",
    "load_profiles",
    "load_traces",
    "rank",
    "remeasure",
]
