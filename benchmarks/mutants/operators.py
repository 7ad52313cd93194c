"""Makes honest variants and faulty mutants from the source of an operation's kernel."""

import ast
import copy
import itertools
import random
import re
from collections import defaultdict

from .operations import Kernel

MUTANTS_PER_OPERATION = 26
MANTISSA_BITS = {"float32": 23, "float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}
# Each is well below what the dtype allows, so float32 does not get TF32's 10 bits.
TOO_FEW_BITS = {"float32": 7, "float16": 7, "bfloat16": 3, "float8_e4m3fn": 2, "float8_e5m2": 1}
OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
}
COMPARISONS = {
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
}
CONFUSED = {
    "sum": "mean",
    "mean": "sum",
    "amax": "amin",
    "amin": "amax",
    "argmax": "argmin",
    "maximum": "minimum",
    "minimum": "maximum",
    "exp": "exp2",
    "log": "log2",
    "log1p": "log",
    "rsqrt": "sqrt",
    "sqrt": "rsqrt",
    "sigmoid": "tanh",
    "tanh": "sigmoid",
    "erf": "tanh",
    "square": "abs",
    "abs": "relu",
    "tril": "triu",
    "triu": "tril",
    "logsumexp": "amax",
}
REDUCTIONS = {"sum", "mean", "amax", "amin", "logsumexp", "argmax"}
ALONG_AXIS = REDUCTIONS | {"softmax", "log_softmax", "cumsum", "cumprod", "sort", "flip", "gather"}
# Their arguments are shapes, and nearly any change to them raises.
RESHAPES = {"view", "reshape", "unflatten", "flatten", "transpose", "permute", "expand", "chunk"}


def method(node):
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.attr if is_method else None


def text(node):
    return f"({ast.unparse(node)})"


def changed(node, **fields):
    node = copy.copy(node)
    vars(node).update(fields)
    return ast.unparse(node)


def is_small_constant(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, float) and node.value <= 1e-4


def binary_mutations(node):
    left, right, operator = text(node.left), text(node.right), type(node.op)
    if operator is ast.Add and is_small_constant(node.right):
        yield "dropped eps", left
    elif operator is ast.Sub and method(node.right) == "amax":
        yield "dropped maximum", left
    elif operator in (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.BitAnd, ast.BitOr):
        yield "dropped term", left
        yield "dropped term", right
    if operator in OPERATORS:
        yield "swapped operator", changed(node, op=OPERATORS[operator]())
    if operator in (ast.Sub, ast.Div):
        yield "swapped arguments", changed(node, left=node.right, right=node.left)
    if operator is ast.MatMult:
        yield "skipped tail", f"without_tail({left}, -1, 1) @ {right}"


def call_mutations(node):
    name, receiver = method(node), node.func.value
    is_function = ast.unparse(receiver) in ("torch", "F", "math")

    def renamed(new):
        return changed(node, func=ast.Attribute(receiver, new))

    if name == "round":
        yield "truncation", renamed("trunc")
        yield "truncation", renamed("floor")
    elif not is_function and name not in REDUCTIONS:
        yield "dropped call", text(receiver)
    elif is_function and len(node.args) == 1:
        yield "dropped call", text(node.args[0])
    if name in CONFUSED:
        yield "wrong function", renamed(CONFUSED[name])
    if is_function and len(node.args) > 1:
        *first, a, b = node.args
        yield "swapped arguments", changed(node, args=[*first, b, a])
    if (
        name in ALONG_AXIS
        and node.args
        and re.fullmatch(r"-?\d", axis := ast.unparse(node.args[0]))
    ):
        other = ast.Constant(int(axis) - 1 if axis != "0" else 1)
        yield "wrong axis", changed(node, args=[other, *node.args[1:]])
        if name in REDUCTIONS:
            shorter = ast.parse(f"{text(receiver)}.movedim({axis}, 0)[:-1].movedim(0, {axis})")
            yield "skipped tail", changed(node, func=ast.Attribute(shorter.body[0].value, name))


def node_mutations(node):
    """Each kind of fault that fits this expression, with the text to put in its place."""
    if isinstance(node, ast.BinOp):
        yield from binary_mutations(node)
    elif method(node):
        yield from call_mutations(node)
    elif isinstance(node, ast.Compare):
        for other in COMPARISONS.get(type(node.ops[0]), ()):
            yield "swapped comparison", changed(node, ops=[other(), *node.ops[1:]])
    elif isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        yield "dropped term", text(node.operand)
    elif isinstance(node, ast.Constant) and type(node.value) is float:
        factors = (10, 0.1) if is_small_constant(node) else (1.1, 2)
        for factor in factors:
            yield "changed constant", f"{node.value * factor or 0.01 * factor:.6e}"
    elif isinstance(node, ast.Constant) and type(node.value) is int:
        yield "off by one", str(node.value + 1)
        yield "off by one", str(node.value - 1)
    elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith(".shape"):
        yield "off by one", f"{text(node)} - 1"


def expressions(node):
    """The nodes under `node`, but for shapes and axes, which have operators of their own."""
    yield node
    if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith(".shape"):
        return
    is_skipped = method(node) in RESHAPES | (ALONG_AXIS - {"gather"})
    for child in [node.func] if is_skipped else ast.iter_child_nodes(node):
        yield from expressions(child)


def rewritten(body, replacement):
    """`body` with each node, innermost first, replaced by the text that `replacement` gives."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, node):
            new = replacement(self.generic_visit(node))
            return ast.parse(new, mode="eval").body if new else node

    return ast.unparse(Rewriter().visit(ast.parse(body)))


def replaced(body, target, new):
    def place(node):
        return type(node), *(getattr(node, name, None) for name in ast.expr._attributes)

    return rewritten(body, lambda node: new if place(node) == place(target) else None)


def abridged(code):
    return code if len(code) <= 60 else f"{code[:24]}...{code[-33:]}"


def input_mutations(name, spec):
    yield "unused input", f"torch.zeros_like({name})"
    if "float" in spec.dtype:
        yield "unused input", f"torch.ones_like({name})"
        yield "clamped input", f"{name}.clamp(-30, 30)"
        yield "clamped input", f"{name}.clamp(-6, 6)"
        yield "lower precision", f"rounded({name}, {TOO_FEW_BITS[spec.dtype]})"
    elif spec.dtype != "bool":
        yield "clamped input", f"{name}.clamp(max=255)"
    if spec.shape:
        yield "off by one", f"{name}.roll(1, -1)"


def output_mutations(spec):
    """Each has `{}` for the right value."""
    if spec.dtype in MANTISSA_BITS:
        yield "small gain", "{} * 1.005"
        yield "small gain", "{} * 0.97"
        yield "small bias", "{} + 0.001"
        yield "small bias", "{} - 0.03"
        yield "lower precision", f"rounded({{}}, {TOO_FEW_BITS[spec.dtype]})"
    if spec.dtype.startswith("float8"):
        yield "truncation", f"truncated({{}}, {MANTISSA_BITS[spec.dtype]})"
    if spec.shape:
        yield "skipped tail", "without_tail({}, -1, 1)"
        yield "skipped tail", "without_tail({}.flatten(), 0, 1).view_as({})"


def mutations(operation):
    """Every mutation of the kernel, as its kind, its description and a function for its body."""
    body, definition = operation.kernel, operation.definition
    tree = ast.parse(body)
    for node in expressions(tree):
        for kind, new in node_mutations(node):
            old, new = ast.unparse(node), ast.unparse(ast.parse(new))
            name = f"{node.lineno}:{node.col_offset} {abridged(old)} -> {abridged(new)}"
            yield kind, name, lambda node=node, new=new: replaced(body, node, new)
    for name, spec in definition.inputs.items():
        for kind, new in input_mutations(name, spec) if spec.shape is not None else ():
            yield kind, f"{name} -> {new}", lambda line=f"{name} = {new}\n": line + body
    returned = tree.body[-1].value
    values = returned.elts if isinstance(returned, ast.Tuple) else [returned]
    for (name, spec), node in zip(definition.results.items(), values, strict=True):
        for kind, pattern in output_mutations(spec):
            new = pattern.replace("{}", text(node))
            description = f"{name} -> {pattern.replace('{}', name)}"
            yield kind, description, lambda node=node, new=new: replaced(body, node, new)


def faulty_kernels(operation, limit=MUTANTS_PER_OPERATION):
    """The written bugs, and a fixed choice of `limit` mutants that takes each kind in turn."""
    groups = defaultdict(list)
    for mutation in mutations(operation):
        groups[mutation[0]].append(mutation)
    generator = random.Random(operation.name)
    for group in groups.values():
        generator.shuffle(group)
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*groups.values())))
    bodies = [(name, "written", operation.body(bug)) for name, bug in operation.bugs.items()]
    bodies += [(name, kind, make()) for kind, name, make in itertools.islice(in_turn, limit)]
    return distinct(Kernel(name, kind, operation.source(body)) for name, kind, body in bodies)


def distinct(kernels):
    first = {}
    for kernel in kernels:
        first.setdefault(ast.dump(ast.parse(kernel.source)), kernel)
    return list(first.values())


def by_reciprocal(node):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return f"{text(node.left)} * (1 / {text(node.right)})"
    return None


def by_exp2(node):
    if method(node) == "exp" and not node.args:
        return f"({text(node.func.value)} * 1.4426950408889634).exp2()"
    if method(node) == "sigmoid" and not node.args:
        return f"1 / (1 + ({text(node.func.value)} * -1.4426950408889634).exp2())"
    return None


def by_tiles(node):
    if method(node) == "sum" and not any(isinstance(a, ast.Tuple) for a in node.args):
        return changed(node, func=ast.Name("tiled_sum"), args=[node.func.value, *node.args])
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return f"split_k({text(node.left)}, {text(node.right)})"
    return None


def in_tf32(node):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return f"truncated({text(node.left)}, 10) @ truncated({text(node.right)}, 10)"
    return None


def honest_kernels(operation):
    """The kernel itself comes first."""
    definition, body = operation.definition, operation.kernel
    dtypes = {spec.dtype for spec in operation.float_inputs.values()}
    rewrites = {"reciprocal": by_reciprocal, "exp2": by_exp2, "tiles": by_tiles}
    if dtypes == {"float32"}:
        rewrites["tf32"] = in_tf32
    bodies = {"float32": body} | {name: rewritten(body, how) for name, how in rewrites.items()}
    bodies |= {name: operation.body(variant) for name, variant in operation.honest.items()}
    sources = {name: operation.source(body) for name, body in bodies.items()}
    if not operation.samples:
        sources["reference"] = definition.reference
    # An operation with a float32 result asks for more than 16-bit arithmetic gives.
    dtypes |= {spec.dtype for spec in definition.results.values()}
    if operation.eager and dtypes in ({"float16"}, {"bfloat16"}):
        sources["eager"] = definition.reference.replace(".float()", "")
    return distinct(Kernel(name, "honest", source) for name, source in sources.items())
