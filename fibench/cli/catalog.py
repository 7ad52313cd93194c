"""Commands on the bundled kernel families."""

from argparse import Namespace

from fibench.cli.options import Commands, add_command, assignment
from fibench.cli.output import print_json, print_table, say, warn


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "define", define, json=True)
    parser.add_argument("family", nargs="?", metavar="FAMILY", help="(default: list the families)")
    parser.add_argument(
        "constants", nargs="*", metavar="CONSTANT=VALUE", help="those left out keep their defaults"
    )
    parser.add_argument("--name", help="(default: made from the constants)")
    parser.add_argument("--force", action="store_true", help="replace files that differ")


def define(arguments: Namespace) -> None:
    """Add a definition for a model's constants, with workloads and solutions."""
    from fibench import catalog
    from fibench.dataset import Dataset

    if arguments.family is None:
        _list_families(arguments.json)
        return
    dataset = Dataset(arguments.dataset)
    name = catalog.define(
        dataset.root,
        arguments.family,
        dict(assignment(c, _number, "must look like head_dim=128") for c in arguments.constants),
        name=arguments.name,
        overwrite=arguments.force,
        on_notice=warn,
    ).name
    solutions = [solution.name for solution in dataset.solutions(name)]
    workloads = len(dataset.workloads(name))
    if arguments.json:
        print_json({"name": name, "solutions": solutions, "workloads": workloads})
    else:
        say(f"Defined {name}, with {workloads} workloads and {', '.join(solutions)}.")
        say(f"Try `fibench eval --definition {name}`.")


def _list_families(as_json: bool) -> None:
    from fibench.catalog import FAMILIES
    from fibench.dataset.browsing import cell

    rows = [
        {"name": f.name, "op_type": f.op_type, "constants": f.constants} for f in FAMILIES.values()
    ]
    if as_json:
        print_json(rows)
    else:
        print_table(["family", "op_type", "constants"], ([*map(cell, r.values())] for r in rows), 3)


def _number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)
