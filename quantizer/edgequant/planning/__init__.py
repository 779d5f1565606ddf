"""From a graph, a target and a recipe to a format, or a reason for float, for every op."""
