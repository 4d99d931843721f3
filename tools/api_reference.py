"""Generate the reference in docs/api.md from the docstrings of the public names.

Run `python -m tools.api_reference` after changing one of them.
"""

import ast
import inspect
import re
from annotationlib import Format
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import streamshard

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
BEGIN_MARKER = "<!-- Generated from the docstrings by `python -m tools.api_reference`. -->"
END_MARKER = "<!-- End of the generated text. -->"
LINE_LENGTH = 120
MAX_DEFAULT_LENGTH = 40
"""A signature shows a longer default value as `...`."""

SECTIONS = {
    "Datasets": ("datasets", "sources.shard_list"),
    "Loaders": ("loader", "pipeline.stats", "jax"),
    "Stages": ("stages", "sources.join"),
    "Shard lists and readers for list-style pipelines": ("sources",),
    "Decoding and encoding": ("codecs",),
    "Writing and checking shards": ("tar", "tasks", "metadata"),
    "Domain split": ("domain",),
    "Errors and error handlers": ("errors", "pipeline.handlers"),
}
"""For each section, the modules and packages that define its names. A name belongs to the first that matches."""

MEMBERS = {
    "DataPipeline": "compose copy append stage set_epoch with_epoch repeat with_length iterator close",
    "FluidInterface": "listed rename_keys extract_keys xdecode log_keys mcached lmdb_cached",
    "IndexedDataset": "keys close",
    "LocalArray": "index with_data without_halo as_torch to to_dtensor",
    "ShardWriter": "write next_stream close",
    "Stats": "bottleneck shares",
    "TarWriter": "write close abort",
    "WebLoader": "set_epoch rebatch state_dict gather_state_dict load_state_dict seek get_step_keys gather padding "
    "explain stats sampler close",
}
"""The documented methods and properties. A chained method with a stage of the same name is documented by that stage."""

_LIST_TITLES = {"Args:": "Parameters:", "Attributes:": "Attributes:", "Raises:": "Raises:"}


@dataclass(frozen=True)
class Entry:
    """One heading of the reference.

    Attributes:
        name: The public name, or `Class.member`.
        module: The module that defines it.
        docstring: Its description.
        parameters: The parameters of a class or function, or None for any other value.
    """

    name: str
    module: str
    docstring: str
    parameters: list[inspect.Parameter] | None = None


@cache
def parse_module(module: str) -> list[ast.stmt]:
    return ast.parse(inspect.getsource(import_module(module))).body


def find_definition(module: str, name: str) -> tuple[str, str]:
    """Follow the imports of `name` in `module`, and return the module that defines it and its name there."""
    for statement in parse_module(module):
        if isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    return find_definition(statement.module or "", alias.name)
    return module, name


def find_variable_docstring(module: str, name: str) -> str:
    """Return the string that follows the assignment of `name` in `module`, or "" if there is none."""
    statements = parse_module(module)
    for statement, following in zip(statements, statements[1:]):
        match statement, following:
            case ast.Assign([ast.Name(target)]), ast.Expr(ast.Constant(str(text))) if target == name:
                return inspect.cleandoc(text)
    return ""


def get_parameters(value: Any) -> list[inspect.Parameter] | None:
    """Return the public parameters of a class or function, without annotations, or None for any other value."""
    if not inspect.isfunction(value) and (not inspect.isclass(value) or issubclass(value, Exception)):
        return None
    factories = {field.name: field.default_factory for field in fields(value)} if is_dataclass(value) else {}
    parameters = []
    for name, parameter in inspect.signature(value, annotation_format=Format.STRING).parameters.items():
        if name != "self" and not name.startswith("_"):
            factory = factories.get(name, MISSING)
            default = parameter.default if factory is MISSING else factory()
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return parameters


def create_entries(package: str, name: str) -> list[Entry]:
    """Return the entry of the public `name` of the module `package`, and those of its members."""
    module, defined_name = find_definition(package, name)
    value = getattr(import_module(module), defined_name)
    own_name = getattr(value, "__name__", name)
    if own_name != name and own_name in streamshard.__all__ and getattr(streamshard, own_name) is value:
        return [Entry(name, module, f"Another name for [`{own_name}`](#{own_name.lower()}).")]
    is_definition = inspect.isclass(value) or inspect.isfunction(value)
    docstring = (
        inspect.cleandoc(value.__doc__ or "") if is_definition else find_variable_docstring(module, defined_name)
    )
    if inspect.isclass(value) and issubclass(value, Exception):
        docstring += "\n\nIt is a subclass of " + " and ".join(f"`{base.__name__}`" for base in value.__bases__) + "."
    entries = [Entry(name, module, docstring, get_parameters(value))]
    for member_name in MEMBERS.get(name, "").split():
        member = getattr(value, member_name)
        entries.append(Entry(f"{name}.{member_name}", module, inspect.getdoc(member) or "", get_parameters(member)))
    return entries


def collect_entries() -> list[Entry]:
    """Return the entries of all public names, in alphabetical order with the classes first."""
    packages = ("streamshard.api", "streamshard.torch_free_api", "streamshard.jax")
    names = sorted((name, package) for package in packages for name in import_module(package).__all__)
    return [entry for name, package in names for entry in create_entries(package, name)]


def find_section(module: str) -> str:
    for title, prefixes in SECTIONS.items():
        if any(f"{module}.".startswith(f"streamshard.{prefix}.") for prefix in prefixes):
            return title
    raise ValueError(f"The module {module} defines a public name, but is in no section. Add it to SECTIONS.")


def format_parameter(parameter: inspect.Parameter) -> str:
    default = parameter.default
    if default is parameter.empty:
        return str(parameter)
    if callable(default):
        return f"{parameter.name}={getattr(default, '__name__', '...')}"
    text = repr(default).replace("'", '"')
    return f"{parameter.name}={text if len(text) <= MAX_DEFAULT_LENGTH else '...'}"


def format_signature(name: str, parameters: list[inspect.Parameter]) -> str:
    parts = list(map(format_parameter, parameters))
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        parts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    lines = [f"{name}("]
    for part in parts:
        if len(lines[-1]) + len(part) >= LINE_LENGTH:
            lines[-1] = lines[-1].rstrip()
            lines.append("    ")
        lines[-1] += f"{part}, "
    return "\n".join(lines).removesuffix(", ") + ")"


def format_paragraph(paragraph: str) -> str:
    """Return a paragraph of a docstring as Markdown. Only a list such as `Args:` needs a change."""
    title, _, body = paragraph.partition("\n")
    if title not in _LIST_TITLES:
        return paragraph
    body = re.sub(r"^ {4}(\S[^:]*): ", r"- `\1`: ", body, flags=re.MULTILINE)
    return f"{_LIST_TITLES[title]}\n\n" + re.sub(r"^ +", "  ", body, flags=re.MULTILINE)


def format_entry(entry: Entry) -> str:
    blocks = [f"{'####' if '.' in entry.name else '###'} `{entry.name}`"]
    if entry.parameters is not None:
        blocks.append(f"```text\n{format_signature(entry.name.rpartition('.')[2], entry.parameters)}\n```")
    return "\n\n".join([*blocks, *map(format_paragraph, entry.docstring.split("\n\n"))])


def format_reference(entries: list[Entry]) -> str:
    contents, sections = ["| Section | Names |", "|---|---|"], []
    for title in SECTIONS:
        section_entries = [entry for entry in entries if find_section(entry.module) == title]
        links = [f"[`{entry.name}`](#{entry.name.lower()})" for entry in section_entries if "." not in entry.name]
        contents.append(f"| {title} | {', '.join(links)} |")
        sections += [f"## {title}", *map(format_entry, section_entries)]
    return "\n\n".join(["\n".join(contents), *sections])


def generate_page() -> str:
    """Return the text of `PAGE`, with the current reference between its markers."""
    text = PAGE.read_text()
    head, tail = text[: text.index(BEGIN_MARKER)], text[text.index(END_MARKER) :]
    return f"{head}{BEGIN_MARKER}\n\n{format_reference(collect_entries())}\n\n{tail}"


if __name__ == "__main__":
    PAGE.write_text(generate_page())
