"""Shows rankings and comparisons: as text, as figures and as a web page."""
