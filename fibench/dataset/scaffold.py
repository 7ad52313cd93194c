"""Makes the starter solution that `fibench new` writes."""

import keyword
import re

from fibench.dataset.browsing import signature_lines
from fibench.dataset.packing import default_author, single_file_solution
from fibench.schema import Definition, Solution

_PYTHON = '''\
import torch


def setup({parameters}):
    """Optional. Plan from shapes, structure and weights; the dict becomes run()'s keywords."""
    return {{}}


def run({parameters}):
{signature}
    raise NotImplementedError({todo!r})
'''

_TRITON_IMPORTS = """\
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(BLOCK: tl.constexpr):
    pass
"""


def starter_solution(
    definition: Definition, name: str, language: str, author: str | None = None
) -> Solution:
    source = _PYTHON.format(
        parameters=", ".join(map(_identifier, definition.inputs)),
        signature="\n".join(
            f"    # {' '.join(line.splitlines())}".rstrip() for line in signature_lines(definition)
        ),
        todo=f"return {', '.join(definition.outputs) or 'None'}",
    )
    if language == "triton":
        source = source.replace("import torch\n", _TRITON_IMPORTS, 1)
    names = {"name": name, "definition": definition.name, "author": author or default_author()}
    return single_file_solution(source, {"language": language}, **names)


def _identifier(name: str) -> str:
    plain = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{plain}_" if keyword.iskeyword(plain) else plain
