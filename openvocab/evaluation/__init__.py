"""Scoring detections against annotations. Nothing here imports torch."""
