"""Reads traces and profiles into DataFrames."""
