"""The parts of the mutation benchmark. `operations.py` describes the format of a corpus."""
