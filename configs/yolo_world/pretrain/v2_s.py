_base_ = "../../_base_/yolo_world.py"
