"""The built-in targets. They register through the same entry point as a partner's."""
