"""Parse shards into a tree of columns, check it, and join or take its rows."""
