"""The evaluator's processes.

caller (no torch)  plans, and alone appends traces
  fork server      has imported torch, and never touches CUDA
    judge          inputs, reference, expected outputs, verdicts
    worker         a fresh, confined one per solution: builds it, calls it, times it
"""
