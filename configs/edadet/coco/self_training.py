# Row 5 of Table 4. It knows the novel names, which is the weak setting; their annotations are never used.
_base_ = "edadet.py"
novel_labels = dict(results="work_dirs/coco_novel_labels.json", score_thr=0.4, novel=True)
train_dataloader = dict(dataset=dict(classes="base+novel", model_boxes=[novel_labels, _base_.rpn_boxes]))
