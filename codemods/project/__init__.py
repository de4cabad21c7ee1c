"""What surrounds a file: its project's settings, ignore files and declared dependencies."""
