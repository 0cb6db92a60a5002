"""Annotations, images, and the samples made from them."""
