"""`tune.goal: speed`: the batch size and learning rate that reach a target soonest."""
