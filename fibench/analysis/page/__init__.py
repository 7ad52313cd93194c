"""The report as one HTML file that needs nothing else, not even a network."""

from fibench.analysis.page.document import write_page

__all__ = ["write_page"]
