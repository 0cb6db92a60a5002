"""Decoding, encoding and drawing images and video."""
