"""OWL-ViT and OWLv2 (Minderer et al., 2022 and 2023), built on the modules of transformers."""
