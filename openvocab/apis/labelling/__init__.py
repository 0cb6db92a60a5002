"""Pseudo-labelling of image-text data (YOLO-World, section 3.4)."""
