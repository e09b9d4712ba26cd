"""Device code, one folder a kernel family. Importing any of it imports the DSL."""
