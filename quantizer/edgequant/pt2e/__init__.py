"""The adapter for torchao's `prepare_pt2e` and `convert_pt2e`."""
