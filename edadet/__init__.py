"""EdaDet (Shi and Yang, ICCV 2023): class-agnostic DETR proposals, classified by dense alignment with CLIP."""
