"""Importers: models from other frameworks, as graph functions."""
