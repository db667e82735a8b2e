"""Sphinx settings. Build the manual with ``make docs``."""

from importlib import metadata

project = "torch_geometric_product"
release = metadata.version(project)
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
]
templates_path = ["_templates"]
html_theme = "furo"
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_default_options = {
    "members": True,
    # These expose caches and private types.
    "exclude-members": "edges, is_dense, device, node_order, get_node_order, "
    "transform, compute_partner_logits",
}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_custom_sections = ["Shapes"]
napoleon_use_ivar = True
