"""`DataQueue`, a queue that a trainer shares with the processes that it starts."""
