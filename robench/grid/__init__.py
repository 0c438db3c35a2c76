"""From settings to cells, from cells to shards, and the store that keeps them."""
