"""What a consortium can be asked to do: a study, a training, or the run of an app bundle."""
