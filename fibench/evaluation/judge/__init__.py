"""The process that owns a device. It draws inputs, runs the reference, and gives verdicts."""
