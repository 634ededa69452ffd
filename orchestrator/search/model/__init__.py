"""`tune.goal: model`: the batch size and learning rate with which the run gives its best model."""
