"""From outputs and expected outputs to a verdict."""
