"""Lays results out as the tables that `fibench export` writes."""
