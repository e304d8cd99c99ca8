"""A hospital's images: its files, and their features under a pretrained backbone."""
