# Table 5: Deformable DETR, with boxes and classes from the same queries.
_base_ = "../lvis/edadet.py"
model = dict(
    masks=False, proposer=dict(loss=dict(extra_thr=None)), classifier=dict(_delete_=True, type="ObjectClassifier")
)
val_evaluator = test_evaluator = dict(protocol="proposals")
