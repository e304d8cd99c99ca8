"""A Flower app that tells malignant breast tumours from benign ones."""
