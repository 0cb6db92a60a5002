"""Prompts, vocabularies and text encoders."""
