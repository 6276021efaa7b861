"""Results, their file format, and the folders in which long runs keep their work."""
