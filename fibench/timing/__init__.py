"""From a callable to samples: the clocks, and the rule for when to stop."""
