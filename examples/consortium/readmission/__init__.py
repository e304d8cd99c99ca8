"""A Flower app that predicts readmission from made-up patients."""
