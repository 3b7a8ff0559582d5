"""How far a prediction can be trusted: whether the folds agree, and whether the case is like the training cases."""
