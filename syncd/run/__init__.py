"""`syncd run`: preparing the root, and the training command with its signals."""
