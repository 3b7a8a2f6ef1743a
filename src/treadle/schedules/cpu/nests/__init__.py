"""The general rule, for any nest of loops."""
