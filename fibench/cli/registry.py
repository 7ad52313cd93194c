"""Commands that change and browse a dataset."""

from argparse import Namespace
from pathlib import Path

from fibench.cli.options import Commands, add_command
from fibench.cli.output import print_json, print_problems, print_table, say, warn


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "init", init, dataset=False)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument(
        "--force", action="store_true", help="back up and replace bundled files that differ"
    )

    parser = add_command(commands, "new", new)
    parser.add_argument("name", metavar="NAME", help="the new solution's name, and its folder")
    parser.add_argument("--definition", help="(default: NAME, if that is a definition)")
    parser.add_argument("--language", default="python", choices=["python", "triton"])
    parser.add_argument("--author", help="(default: your user name)")

    parser = add_command(commands, "submit", submit, json=True)
    parser.add_argument("path", type=Path, metavar="PATH", help="a JSON, source file or folder")
    parser.add_argument("--definition", help="what the sources implement")
    parser.add_argument("--name", help="(default: the file's or folder's name)")
    parser.add_argument("--author", help="(default: your user name)")
    parser.add_argument("--language", help="(default: told from the sources)")
    parser.add_argument("--entry-point", metavar="FILE::SYMBOL", help="(default: main.*::run)")
    parser.add_argument("--force", action="store_true", help="replace a solution of that name")

    parser = add_command(commands, "unpack", unpack)
    parser.add_argument("solution", metavar="NAME|FILE")
    parser.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="(default: its name)")

    parser = add_command(commands, "list", list_, json=True)
    kinds = ["definitions", "solutions", "workloads"]
    parser.add_argument("kind", nargs="?", choices=kinds, help="(default: definitions)")
    parser.add_argument("--definition", help="list only this definition's solutions or workloads")

    parser = add_command(commands, "show", show, json=True)
    parser.add_argument("name", metavar="NAME", help="a definition or a solution")

    add_command(commands, "validate", validate, json=True)


def init(arguments: Namespace) -> None:
    """Lay out a starter dataset."""
    from fibench.catalog import write_registry

    write_registry(arguments.folder, overwrite=arguments.force, on_notice=warn)
    say(f"Wrote a starter dataset. Try `fibench list --dataset {arguments.folder}`")


def new(arguments: Namespace) -> None:
    """Scaffold a solution with the right signature."""
    from fibench.dataset import Dataset, packing, scaffold

    definition = Dataset(arguments.dataset).definition(arguments.definition or arguments.name)
    name = arguments.name if arguments.definition else f"my_{definition.name}"
    solution = scaffold.starter_solution(definition, name, arguments.language, arguments.author)
    folder = packing.unpack(solution)
    say(f"Edit {folder / 'main.py'}, then try it with `fibench eval --solution {folder}`.")


def submit(arguments: Namespace) -> None:
    """Validate a solution and file it in the dataset."""
    from fibench.dataset import Dataset, packing, submission

    solution = packing.load_solution(
        arguments.path,
        definition=arguments.definition,
        name=arguments.name,
        author=arguments.author,
        language=arguments.language,
        entry_point=arguments.entry_point,
    )
    for key in solution.unknown_keys():
        warn(f"{arguments.path}: the key {key!r} is kept, but means nothing to fibench")
    path = submission.submit(Dataset(arguments.dataset), solution, overwrite=arguments.force)
    if arguments.json:
        print_json({"name": solution.name, "hash": solution.hash, "path": str(path)})
    else:
        say(f"Filed {solution.name} as {path}")


def unpack(arguments: Namespace) -> None:
    """Write a solution's sources to a folder, to edit and submit again."""
    from fibench.dataset import Dataset, packing

    if Path(arguments.solution).is_file():
        solution = packing.load_solution(Path(arguments.solution))
    else:
        solution = Dataset(arguments.dataset).solution(arguments.solution)
    say(f"Unpacked {solution.name} to {packing.unpack(solution, arguments.folder)}")


def list_(arguments: Namespace) -> None:
    """List definitions, solutions or workloads."""
    from fibench.dataset import Dataset, browsing

    dataset = Dataset(arguments.dataset)
    kind = arguments.kind or ("solutions" if arguments.definition else "definitions")
    rows = browsing.LISTINGS[kind](dataset, arguments.definition)
    print_problems(dataset.problems)
    if arguments.json:
        print_json(rows)
    elif rows:
        words = sum(not isinstance(cell, int) for cell in rows[0].values())
        print_table(list(rows[0]), ([browsing.cell(v) for v in r.values()] for r in rows), words)
    else:
        say(f"There are no {kind}.")


def show(arguments: Namespace) -> None:
    """Show a definition or a solution."""
    from fibench.dataset import Dataset, browsing
    from fibench.schema import Definition, Solution

    dataset = Dataset(arguments.dataset)
    kinds: list[type[Definition | Solution]] = [Definition, Solution]
    record = dataset.find(arguments.name, *kinds)
    print_problems(dataset.problems)
    if arguments.json:
        print_json(record.to_dict())
    else:
        say("\n".join(browsing.describe(record)))


def validate(arguments: Namespace) -> int:
    """Check every file of a dataset, with no GPU."""
    from fibench.dataset import Dataset, validation
    from fibench.dataset.problems import by_cause

    problems = validation.validate(Dataset(arguments.dataset))
    errors = sum(problem.severity == "error" for problem in problems)
    if arguments.json:
        print_json([problem.to_dict() for problem in problems])
    else:
        for problem in by_cause(problems):
            say(f"{problem.severity}: {problem}")
        say(f"Errors: {errors}. Warnings: {len(problems) - errors}.")
    return 1 if errors else 0
