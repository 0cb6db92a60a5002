_base_ = "openvocab::yolo_world/quickstart.py"
model = dict(neck=dict(type="ExcitedPAN"))
