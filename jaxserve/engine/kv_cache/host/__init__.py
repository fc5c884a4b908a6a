"""The host cache: a second tier of KV pages and snapshots, in memory that outlives the engine."""
