"""What the app trains, and how a trained model is scored."""
