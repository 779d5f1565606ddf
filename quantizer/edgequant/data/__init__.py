"""Reads calibration data in its various forms, and yields flat lists of checked inputs."""
