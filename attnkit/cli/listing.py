"""`attnkit list`."""

from typing import Any

from attnkit._errors import InvalidInput
from attnkit.blueprint import forms
from attnkit.blueprint.decoding import nearest
from attnkit.blueprint.encoding import encode
from attnkit.blueprint.files import presets
from attnkit.blueprint.registry import TRAITS, kinds
from attnkit.blueprint.routine import routines
from attnkit.blueprint.schema import field_notes, summary
from attnkit.cli.printing import inline, print_columns
from attnkit.targets import get_target, target_names

_SECTIONS = (*TRAITS, "routine", "preset", "target")


def list_all(section: str | None) -> None:
    """Print one section, or all of them."""
    if section is not None and section.lower() not in _SECTIONS:
        raise InvalidInput(f"there is no section {section!r}. {nearest(section, _SECTIONS)}")
    for index, name in enumerate(_SECTIONS if section is None else [section.lower()]):
        print("\n" * bool(index) + name)
        if name == "routine":
            print_columns(
                (each.name, f"priority {each.priority}", each.scope.operator, ", ".join(each.scope.vendors))
                for each in routines()
            )
        elif name == "preset":
            notes = {preset: path.read_text("utf-8").partition("\n")[0] for preset, path in presets().items()}
            print_columns((preset, note.removeprefix("# ")) for preset, note in notes.items())
        elif name == "target":
            print_columns(map(_target_row, target_names()))
        else:
            for kind, component in sorted(kinds(name).items()):
                print(f"  {kind}: {summary(component)}".rstrip(": "))
                print_columns((_field_row(component, field) for field in forms.fields_of(component, name).values()), 6)


def _field_row(component: Any, field: forms.Field) -> tuple[str, str]:
    if field.default is forms.REQUIRED:
        default = "required"
    elif field.default is None or field.default is forms.COMPUTED:
        default = "optional"
    else:
        default = f"{inline(encode(field.default, field.form, lenient=True))} by default"
    return field.key, f"{forms.describe(field.form)}; {default}. {field_notes(component).get(field.attribute, '')}"


def _target_row(name: str) -> tuple[str, str, str, str]:
    target = get_target(name)
    instructions = ", ".join(dict.fromkeys(each.name for each in target.instructions))
    return name, f"planes of {target.plane_size}", f"{target.shared_bytes // 1024} KiB shared", instructions
