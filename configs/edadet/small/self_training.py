# Row 5. It knows the novel names, which is the weak setting; their annotations are never used.
_base_ = "edadet.py"
novel_labels = dict(results="work_dirs/small_novel_labels.json", score_thr=0.025, novel=True)  # its scores are low
train_dataloader = dict(dataset=dict(classes="base+novel", model_boxes=[novel_labels]))
