"""What loaders do for the frameworks that drive them. None of those is imported here."""
