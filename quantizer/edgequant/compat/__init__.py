"""The upstream quantizers' names and setters, mapped onto recipes."""
