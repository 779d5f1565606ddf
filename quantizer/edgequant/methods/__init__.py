"""Programs with several methods."""
