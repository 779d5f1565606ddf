"""The inputs of an exported program: their specifications, and how calls map onto them."""
