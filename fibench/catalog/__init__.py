"""The bundled kernel families, and their packing into a dataset.

Each operation has a folder. Its `family.py` describes it, and is the only file there that fibench
imports. The other files are read as text and packed into definitions and solutions, so nothing
here imports torch.
"""

from fibench.catalog.families import FAMILIES, with_family_rules
from fibench.catalog.registry import define, write_registry

__all__ = ["FAMILIES", "define", "with_family_rules", "write_registry"]
