"""The post-training pipeline: from a float graph, a recipe and data to a measured result."""
