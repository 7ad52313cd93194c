"""The records of the FlashInfer Trace format. fibench only ever adds keys to them."""

from fibench.schema.definition import Axis, Definition, Domain, Role, TensorSpec
from fibench.schema.dtypes import DTYPES, DType
from fibench.schema.record import Record
from fibench.schema.settings import Settings, Tolerance
from fibench.schema.solution import Solution, Source, Spec
from fibench.schema.trace import (
    TIMES,
    Conditions,
    Correctness,
    Environment,
    Evaluation,
    Measurement,
    Performance,
    Provenance,
    Status,
    Trace,
)
from fibench.schema.workload import BlobInput, RandomInput, ScalarInput, Workload

__all__ = [
    "DTYPES",
    "TIMES",
    "Axis",
    "BlobInput",
    "Conditions",
    "Correctness",
    "DType",
    "Definition",
    "Domain",
    "Environment",
    "Evaluation",
    "Measurement",
    "Performance",
    "Provenance",
    "RandomInput",
    "Record",
    "Role",
    "ScalarInput",
    "Settings",
    "Solution",
    "Source",
    "Spec",
    "Status",
    "TensorSpec",
    "Tolerance",
    "Trace",
    "Workload",
]
