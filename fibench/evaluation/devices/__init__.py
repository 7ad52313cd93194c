"""The devices that an evaluator may use, on this host or on a Ray cluster."""
