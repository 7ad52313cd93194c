"""The confined process that runs one solution. It never sees an expected output."""
