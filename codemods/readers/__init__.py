"""Find the code that reads a batch which a fix would change, and ask whether it could tell."""
