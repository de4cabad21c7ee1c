"""mypy stubs and the plugin that applies them."""
