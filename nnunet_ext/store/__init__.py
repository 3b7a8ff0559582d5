"""What lies on disk: settings, plans, models, folds, checkpoints and splits."""
