"""Read traces: as a DataFrame, a leaderboard, a comparison or a page. Nothing imports torch."""

from fibench.analysis.comparison import Comparison, compare, remeasure
from fibench.analysis.current import latest
from fibench.analysis.leaderboard import Report, rank
from fibench.analysis.load.profiles import load_profiles
from fibench.analysis.load.sources import BadLineWarning
from fibench.analysis.load.traces import load_traces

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
