"""Recording a program's calls as workloads."""
