"""Model-labelled data: from class names, or from captions (YOLO-World, section 3.4)."""
