"""The tutorials' cog markers call these functions to copy code and results from the examples."""

import ast
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def code(example: str, *names: str) -> None:
    """Prints the named top-level functions, classes and constants of an example as a code block."""
    source = (ROOT / "examples" / f"{example}.py").read_text(encoding="utf-8")
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            found[node.name] = lines[first - 1 : node.end_lineno]
        elif isinstance(node, ast.Assign):
            name = ast.unparse(node.targets[0]).strip("(").partition(",")[0]
            found[name] = lines[node.lineno - 1 : node.end_lineno]
    print("```python", "\n\n\n".join("\n".join(found[name]) for name in names), "```", sep="\n")


def result(example: str) -> None:
    """Prints an example's command, and the results and the picture that `pictures.py` saved."""
    printed = (ROOT / "docs/pictures" / f"{example}.txt").read_text(encoding="utf-8")
    print(f"```console\n$ python examples/{example}.py\n{printed}```\n")
    print(f"![What {example}.py draws](../pictures/{example}.png)")
