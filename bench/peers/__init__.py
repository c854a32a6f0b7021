"""The loaders that shardfeed is raced against. Each says which settings won, and over what."""
