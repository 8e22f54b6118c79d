"""Sphinx's settings. `make docs` builds the site into build/docs."""

import re

project = "ravine"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", "ravine"
html_show_copyright = False
smartquotes = False  # Quoted values must be fit to copy.
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
add_module_names = False
# The docstrings' equations have no language, and examples say theirs.
highlight_language = "none"


def show_equations_as_they_are(app, what, name, member, options, lines):
    """In a docstring, an indented block after an empty line is a formula or code."""
    text, *sections = re.split(r"(\n\n\w+:\n)", "\n".join(lines), maxsplit=1)
    text = re.sub(r"(?m)^(\S.*\n\n)(?=    )", r"\1::\n\n", text)
    lines[:] = "".join([text, *sections]).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", show_equations_as_they_are, priority=0)
