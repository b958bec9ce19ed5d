"""Sphinx's settings. From the root: sphinx-build -W -c docs/site . build/site

The root of the repository is the root of the site, so a relative link means the same on both.
"""

import sys
from pathlib import Path

import survweight

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "survweight"
copyright = "the survweight developers"
release = survweight.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "myst_nb",
    "sphinx_copybutton",
    "site_navigation",
    "site_reference",
]

root_doc = "README"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/**.md",
    "docs/reference/**.rst",
    "vignettes/*.ipynb",
    "survweight/datasets/files/SOURCES.md",
]
exclude_patterns = [".*", "build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
nb_execution_mode = "off"  # vignettes/build.py stores the outputs
nb_merge_streams = True
smartquotes_action = "D"  # dashes only, as "auto" must be copied with straight quotes
mathjax_path = "https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-svg.js"  # read by the browser

default_role = "literal"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autosummary_generate = False
napoleon_google_docstring = False
napoleon_use_param = False  # these two keep "a, b : type" whole
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme = "furo"
html_theme_options = {"top_of_page_buttons": []}
html_static_path = ["static"]
html_css_files = ["style.css"]
html_copy_source = False
copybutton_prompt_text = r">>> |\.\.\. "
copybutton_prompt_is_regexp = True
