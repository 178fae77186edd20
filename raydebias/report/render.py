"""Fills the HTML templates, escaping every value."""

from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("raydebias.report"), autoescape=True, undefined=jinja2.StrictUndefined
)


def render(template: str, **values: Any) -> bytes:
    # A file's name may hold bytes that are no text.
    return _TEMPLATES.get_template(template).render(values).encode(errors="replace")
