_base_ = "openvocab::yolo_world/quickstart.py"
model = dict(_delete_=True, type="GridDetector", input_size=128, text_encoder=dict(type="ClipTextEncoder"))
