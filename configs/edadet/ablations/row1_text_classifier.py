# Table 4, row 1: CLIP's text embeddings as the classifier of the last decoder layer's queries.
_base_ = "../coco/edadet.py"
model = dict(
    text_encoder=dict(templates=["a photo of a {}."]),
    proposer=dict(loss=dict(extra_thr=None)),
    classifier=dict(_delete_=True, type="ObjectClassifier"),
)
train_dataloader = dict(dataset=dict(model_boxes=[]))
