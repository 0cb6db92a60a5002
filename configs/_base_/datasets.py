# Where each dataset goes; docs/datasets.md says where it comes from. OPENVOCAB_DATA moves data/.
objects365 = dict(annotations="data/objects365v1/objects365_train.json", images="data/objects365v1/train")
objects365_val = dict(annotations="data/objects365v1/objects365_val.json", images="data/objects365v1/val")
gqa = dict(annotations="data/gqa/final_mixed_train_no_coco.json", images="data/gqa/images")
flickr = dict(annotations="data/flickr/final_flickr_separateGT_train.json", images="data/flickr/images")
cc3m_lite = dict(annotations="data/cc3m/cc3m_pseudo_annotations.json", images="data/cc3m/images")
coco_train = dict(annotations="data/coco/annotations/instances_train2017.json", images="data/coco/train2017")
coco_val = dict(annotations="data/coco/annotations/instances_val2017.json", images="data/coco/val2017")
# OV-COCO's public split leaves out the images without a box of its classes.
ov_coco_train = dict(**coco_train, classes="base", images_with="base")
ov_coco_val = dict(**coco_val, images_with="base+novel")
lvis_train = dict(annotations="data/coco/lvis/lvis_v1_train.json", images="data/coco")
lvis_val = dict(annotations="data/coco/lvis/lvis_v1_val.json", images="data/coco")
lvis_minival = dict(annotations="data/coco/lvis/lvis_v1_minival_inserted_image_name.json", images="data/coco")
