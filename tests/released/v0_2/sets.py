"""The config file names no Python source."""
