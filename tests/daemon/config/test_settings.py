"""The schema, and the manual's tables that follow from it."""

import re
from pathlib import Path

from kvd.daemon.config.settings import Settings

PAGE = Path(__file__).parents[3] / "docs/configuration.md"


def row(name, field):
    default = field.default
    if field.default_factory:
        shown = "varies"
    elif default in ("", (), None):
        shown = "unset"
    elif isinstance(default, tuple):
        shown = f"`{','.join(default)}`"
    else:
        shown = f"`{str(default).lower() if isinstance(default, bool) else default}`"
    return f"| `{name}` | {shown} | {field.description} |"


def test_the_manuals_tables_are_the_schema():
    rows = [row(name, field) for name, field in Settings.model_fields.items()]
    tables = re.findall(r"^\| Setting .*\n.*\n((?:\|.*\n)+)", PAGE.read_text(), re.M)
    assert "".join(tables).splitlines() == rows, "the rows should be:\n" + "\n".join(rows)


def test_every_setting_has_one_line_of_help():
    for name, field in Settings.model_fields.items():
        assert re.fullmatch(r".+\.", field.description or ""), name


def test_every_default_is_a_valid_value():
    """pydantic does not check defaults."""
    assert Settings(**dict(Settings())) == Settings()
