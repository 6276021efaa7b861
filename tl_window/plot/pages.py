"""HTML from templates, in which every value is escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tl_window.storage.files import PathLike, write_atomically

_TEMPLATES = Environment(
    loader=PackageLoader("tl_window.plot"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def save_page(path: PathLike, body: str) -> None:
    """Write what a notebook shows as a page of its own."""
    page = f'<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,">{body}'
    write_atomically(path, page.encode(errors="replace"))
