"""From findings to a page, for studies and trainings alike."""
