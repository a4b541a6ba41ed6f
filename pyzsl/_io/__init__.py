"""Reading users' files and arrays, and checking them. Nothing here knows of a model."""
