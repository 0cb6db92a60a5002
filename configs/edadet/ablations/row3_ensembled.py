# Table 4, row 3: row 2 with CLIP's 80 prompt templates.
_base_ = "../coco/edadet.py"
model = dict(classifier=dict(_delete_=True, type="ObjectClassifier", own_layers=3))
