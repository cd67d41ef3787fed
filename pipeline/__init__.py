"""How it is computed: plan, task graph, folds, transforms, merge and vote."""
