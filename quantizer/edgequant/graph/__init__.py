"""Reading and editing exported graphs."""
