# Testing edadet.py's model with this writes its detections on the training images, for self_training.py.
_base_ = "edadet.py"
test_dataloader = dict(dataset=dict(**_base_.coco_train, images_with="base", max_images=1215))
test_evaluator = dict(results_file="work_dirs/small_novel_labels.json")
